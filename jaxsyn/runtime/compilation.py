"""Compilation with the backend's XLA options, and background threads that compile while weights load."""

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import jax

from jaxsyn.runtime.sharding import Params

ReturnType = TypeVar("ReturnType")

_CPU_COMPILER_OPTIONS = {
    "xla_cpu_prefer_vector_width": 512,
    # YNNPACK is faster than XLA's loops for matrix products, and slower for reductions.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
}
_GPU_COMPILER_OPTIONS = {
    # Use cuBLAS's heuristics. Autotuning compiles and times dozens of kernels for each matrix product.
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_autotune_level": 0,
}
_executor = ThreadPoolExecutor(thread_name_prefix="compilation")


def jit(function: Callable[..., Any], **jit_options: Any) -> Any:
    """Returns `jax.jit(function, **jit_options)` with the compiler options of the default backend."""
    return jax.jit(function, compiler_options=_get_compiler_options(), **jit_options)


@functools.cache
def _get_compiler_options() -> dict[str, Any]:
    compiler_options = _CPU_COMPILER_OPTIONS if jax.default_backend() == "cpu" else _GPU_COMPILER_OPTIONS
    try:
        jax.jit(lambda: 0, compiler_options=compiler_options).lower().compile()
    except jax.errors.JaxRuntimeError:  # a later XLA version may remove an option
        return {}
    return compiler_options


def submit_background_task(function: Callable[[], ReturnType]) -> Future[ReturnType]:
    """Runs `function` on a thread, or synchronously in a multi-process job, which requires one execution order."""
    if jax.process_count() == 1:
        return _executor.submit(function)
    future: Future[ReturnType] = Future()
    future.set_result(function())
    return future


class PendingParams(Mapping[str, Any]):
    """Parameters that load in the background. Reading a value blocks until `load_params` has returned.

    Attributes:
        specs: The shape, dtype and sharding of each parameter, available immediately.
    """

    def __init__(self, specs: Params, load_params: Callable[[], Params]) -> None:
        self.specs = specs
        self._future = submit_background_task(load_params)

    def __getitem__(self, parameter_path: str) -> Any:
        return self._future.result()[parameter_path]

    def __iter__(self) -> Iterator[str]:
        return iter(self.specs)

    def __len__(self) -> int:
        return len(self.specs)


def get_specs(tree: Any) -> Any:
    """Replaces each device array in `tree` by its shape, dtype and sharding, without blocking on `PendingParams`."""

    def get_spec(leaf: Any) -> Any:
        if isinstance(leaf, PendingParams):
            return leaf.specs
        if isinstance(leaf, jax.Array):
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding)
        return leaf

    return jax.tree.map(get_spec, tree)


class Program:
    """`jax.jit(function, **jit_options)`, with a compilation that can start before the arguments exist."""

    def __init__(self, function: Callable[..., Any], **jit_options: Any) -> None:
        self.jitted_function = jit(function, **jit_options)
        self._compilations: dict[Hashable, Future[None]] = {}

    def start_compilation(self, *arguments: Any) -> None:
        """Starts compiling for `arguments`, which may contain `jax.ShapeDtypeStruct`s and `PendingParams`."""
        specs = get_specs(arguments)
        signature = _get_signature(specs)

        def compile_program() -> None:
            self.jitted_function.lower(*specs).compile()

        if signature not in self._compilations:
            self._compilations[signature] = submit_background_task(compile_program)

    def __call__(self, *arguments: Any) -> Any:
        # A call during the compilation would compile a second time. Afterwards, the executable is in JAX's cache.
        is_compiling = not all(future.done() for future in self._compilations.values())
        if is_compiling and (compilation := self._compilations.get(_get_signature(arguments))):
            compilation.result()
        return self.jitted_function(*arguments)


def _get_signature(arguments: Any) -> Hashable:
    """Returns the tree structure of `arguments`, with the shape of each array and the value of each other leaf."""
    leaves, tree_structure = jax.tree.flatten(arguments)
    return tree_structure, tuple(getattr(leaf, "shape", leaf) for leaf in leaves)
