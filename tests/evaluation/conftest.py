"""Fixtures for the evaluation tests."""

import pytest

from jaxsyn.evaluation.reporting import plots


@pytest.fixture
def disabled_plots(monkeypatch):
    """Skips plot rendering, which is slow and is covered by test_report.py."""
    monkeypatch.setattr(plots, "draw_plots", lambda *_: [])


@pytest.fixture
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
