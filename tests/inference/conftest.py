"""Fixtures for the inference tests."""

import dataclasses

import pytest

from jaxsyn import api
from jaxsyn.inference.engine import Engine
from jaxsyn.inference.programs import GenerationPrograms


@pytest.fixture(scope="package")
def generator(tiny_model):
    """A `TextGenerator` for `tiny_model` in float32."""
    return api.load(tiny_model, dtype="float32")


@pytest.fixture
def create_isolated_generator(generator):
    """A function that copies `generator` with overridden limits, no key-value cache and no compiled programs."""

    def create_generator(**limit_overrides):
        engine = generator.engine
        limits = dataclasses.replace(engine.limits, **limit_overrides)
        isolated_engine = Engine(engine.model, engine.stop_ids, packer=engine.packer, limits=limits)
        isolated_engine.programs = GenerationPrograms(engine.model)
        return dataclasses.replace(generator, engine=isolated_engine)

    return create_generator


@pytest.fixture
def record_calls(monkeypatch):
    """A function that patches a method, and returns the list that receives each call's arguments, including `self`."""

    def patch_method(target_class, method_name):
        calls = []
        original_method = getattr(target_class, method_name)

        def record_call(*arguments):
            calls.append(arguments)
            return original_method(*arguments)

        monkeypatch.setattr(target_class, method_name, record_call)
        return calls

    return patch_method
