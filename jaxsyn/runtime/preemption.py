"""Conversion of SIGTERM into a stop request that all processes handle at the same step boundary."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jax.sharding import Mesh

from jaxsyn.runtime import sharding


@contextlib.contextmanager
def handle_preemption() -> Iterator[Callable[[], bool]]:
    """Installs a SIGTERM handler, and yields a `should_stop` function to call once after each step.

    After any process has received SIGTERM, `should_stop` first returns True at the same step on all processes.
    """
    stop_event = threading.Event()
    with contextlib.ExitStack() as exit_stack:
        if threading.current_thread() is threading.main_thread():
            previous_handler = signal.signal(signal.SIGTERM, lambda *_: stop_event.set())
            exit_stack.callback(signal.signal, signal.SIGTERM, previous_handler)
        if jax.process_count() == 1:
            yield stop_event.is_set
        else:
            mesh = sharding.create_mesh((jax.device_count(), 1, 1))
            yield _PreemptionSync(mesh, stop_event).should_stop


class _PreemptionSync:
    """The logical OR of `stop_event` over all processes."""

    def __init__(self, mesh: Mesh, stop_event: threading.Event) -> None:
        self._mesh = mesh
        self._stop_event = stop_event
        self._sum_flags = jax.jit(
            lambda stop_flags: stop_flags.sum(), out_shardings=sharding.get_replicated_sharding(mesh)
        )
        self._request_count: jax.Array | int = 0

    def should_stop(self) -> bool:
        """Returns the previous call's all-reduce result, so that no host blocks, and starts the next all-reduce."""
        if int(self._request_count):
            return True
        local_flags = np.full(self._mesh.size, self._stop_event.is_set(), np.int32)
        self._request_count = self._sum_flags(sharding.shard_batch(local_flags, self._mesh))
        return False
