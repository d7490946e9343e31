"""Runs each measurement in a separate process, whose exit frees the device memory."""

import importlib
import multiprocessing
from concurrent.futures import ProcessPoolExecutor


def call_in_subprocess(function_path, *arguments, **keyword_arguments):
    """Calls `function_path` ("module.function") in a new process, so the caller imports neither JAX nor PyTorch."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(_call_function, function_path, *arguments, **keyword_arguments).result()


def _call_function(function_path, *arguments, **keyword_arguments):
    module_name, function_name = function_path.split(".")
    return getattr(importlib.import_module(f"benchmarks.gpu.{module_name}"), function_name)(
        *arguments, **keyword_arguments
    )
