"""Fixtures that tests of several packages share."""

import os
from pathlib import Path

import pytest

from jaxsyn.grounding import judges
from jaxsyn.inference import loading
from tests.helpers.fake_systems import FakeSystem
from tests.helpers.tiny_models import save_tiny_model, train_tiny_model


@pytest.fixture(scope="session", autouse=True)
def fake_system_loader():
    """Patches `loading.load_model` to accept a `FakeSystem` as well as a `System`."""
    load_real_model = loading.load_model

    def load_model(system, **loading_options):
        return (
            system.create_generator() if isinstance(system, FakeSystem) else load_real_model(system, **loading_options)
        )

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(loading, "load_model", load_model)
        yield


@pytest.fixture(scope="session", autouse=True)
def builtin_default_judge():
    """Makes the built-in judge the default, since it loads no model. A subprocess requires `--judge=builtin`."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(judges, "DEFAULT_JUDGE", "builtin")
        yield


@pytest.fixture(scope="session")
def public_data():
    """The directory of public datasets and model configs."""
    if not os.environ.get("JAXSYN_DATA"):
        pytest.skip("JAXSYN_DATA is not set to the public data directory")
    return Path(os.environ["JAXSYN_DATA"]).resolve()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The directory of a random two-layer Llama with SmolLM2's tokenizer and chat template."""
    return save_tiny_model(tmp_path_factory.mktemp("tiny-model"))


@pytest.fixture(scope="session")
def tiny_checkpoint(tiny_model, tmp_path_factory):
    """The workdir of a postfix trained on `tiny_model`."""
    return train_tiny_model(tiny_model, tmp_path_factory.mktemp("runs") / "postfix", {"train.alpha": 1})
