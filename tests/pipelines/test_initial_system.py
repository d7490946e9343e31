"""Tests of the settings that a run inherits from `train.init` or from an exported model."""

import shutil

import huggingface_hub
import pytest

from jaxsyn import api
from jaxsyn.checkpointing.export_metadata import ExportMetadata, write_export_metadata
from jaxsyn.errors import UserError
from tests.pipelines.planning import make_context_rows


def test_resolve_initial_system_reads_system_message_of_hub_export(
    make_plan, long_context_model, tmp_path, monkeypatch
):
    snapshot_directory = shutil.copytree(long_context_model, tmp_path / "snapshot")
    write_export_metadata(snapshot_directory, ExportMetadata("Exported.", "auto", ""))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *args, **kwargs: snapshot_directory)
    plan = make_plan(make_context_rows([1], completion="A"), {"model.name": "owner/model"})
    assert plan.config.system_message == api.describe("owner/model").system_message == "Exported."


def test_resolve_initial_system_rejects_workdir_as_initial_checkpoint(tiny_checkpoint):
    with pytest.raises(UserError, match="must be different directories"):
        api.plan_run("train", {"train.init": tiny_checkpoint}, None, tiny_checkpoint)


def test_resolve_initial_system_rejects_unsupported_format_version(tiny_checkpoint, tmp_path):
    checkpoint_directory = shutil.copytree(tiny_checkpoint, tmp_path / "checkpoint")
    metadata_path = checkpoint_directory / "run.json"
    metadata_path.write_text(metadata_path.read_text().replace('"format_version": 1', '"format_version": 99'))
    with pytest.raises(UserError, match="format version 99"):
        api.plan_run("train", {"train.init": checkpoint_directory}, None, tmp_path / "run")
    with pytest.raises(UserError, match="format version 99"):
        api.describe(checkpoint=checkpoint_directory)
