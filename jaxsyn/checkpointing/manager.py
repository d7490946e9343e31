"""Saves and restores training checkpoints. This is the only module that imports Orbax, on first use."""

import collections
import contextlib
import logging
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import jax
from jaxtyping import PyTree

from jaxsyn.checkpointing.workdir import FORMAT_VERSION, PARAMS_ITEM_NAME, Workdir
from jaxsyn.errors import UserError

MAX_CHECKPOINT_COUNT = 2

_OPT_STATE_ITEM_NAME = "optimiser"
_OBJECTIVE_STATE_ITEM_NAME = "memory"
# Expired checkpoints are renamed into this directory before deletion, so a numbered directory is always complete.
_TRASH_DIRECTORY_NAME = "trash"
_SAVE_TIMEOUT_SECONDS = 24 * 3600  # Orbax's default of 20 minutes is too short for a large model on a slow disk
_TENSORSTORE_ERRNO_PATTERN = re.compile(r"os_error_code='(\d+)'")


class CheckpointManager:
    """A context manager that saves checkpoints atomically and retains the last `MAX_CHECKPOINT_COUNT`.

    Every process must make the same calls. Exiting the context waits for the pending save. A method that detects a
    failed write removes the partial checkpoint and raises `UserError`.

    Args:
        workdir: The run's directory.
        is_async: Whether a single process writes in the background. If the arrays are in host memory, they cannot be
            donated until they are written, so the next training step allocates a second copy of them.
    """

    def __init__(self, workdir: Workdir, *, is_async: bool = True) -> None:
        self._workdir = workdir
        # With several processes, a failed asynchronous write blocks in a barrier until the timeout before it raises.
        self._is_async = is_async and jax.process_count() == 1
        self._orbax_manager: Any = None
        self._pending_step: int | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: object, exception: BaseException | None, traceback: object) -> None:
        try:
            self.wait_for_save()
        except UserError as write_error:
            if isinstance(exception, UserError):  # such as a non-finite loss, which would recur after resuming
                raise UserError(f"{exception}\nThe pending save then failed: {write_error}") from None
            raise
        finally:
            if self._orbax_manager is not None:
                self._orbax_manager.close()

    def save_checkpoint(
        self, step: int, *, example_count: int, params: PyTree, opt_state: PyTree, objective_state: PyTree
    ) -> None:
        """Waits for the pending save and starts the save of `step`. The arrays may be donated after the call.

        Args:
            step: The number of completed training steps, which is also the name of the checkpoint directory.
            example_count: The number of examples in the completed steps.
            params: The trainable parameters.
            opt_state: The optimizer state.
            objective_state: The objective's arrays, such as DPO's reference log-probabilities. May be empty.
        """
        self.wait_for_save()
        ocp = _import_orbax()
        trees_by_item_name = {
            PARAMS_ITEM_NAME: params,
            _OPT_STATE_ITEM_NAME: opt_state,
            _OBJECTIVE_STATE_ITEM_NAME: objective_state,
        }
        save_args_by_item_name = {
            "progress": ocp.args.JsonSave({"format_version": FORMAT_VERSION, "step": step, "examples": example_count})
        }
        for item_name, tree in trees_by_item_name.items():
            if leaves_by_name := _flatten_with_names(tree):
                save_args_by_item_name[item_name] = ocp.args.StandardSave(leaves_by_name)
        with self._translate_write_errors(step):
            if self._orbax_manager is None:
                self._orbax_manager = _create_orbax_manager(
                    self._workdir.checkpoints_directory, is_async=self._is_async
                )
            self._orbax_manager.save(step, args=ocp.args.Composite(**save_args_by_item_name), force=True)
        self._pending_step = step
        self.check_for_errors()

    def wait_for_save(self) -> None:
        """Blocks until the pending save, if any, is committed."""
        if (step := self._pending_step) is None:
            return
        self._pending_step = None
        with self._translate_write_errors(step):
            self._orbax_manager.wait_until_finished()
        if jax.process_index() == 0:
            self._remove_temporary_directories()

    def check_for_errors(self) -> None:
        """Raises `UserError` if the pending save has failed. Does not wait for a save in progress."""
        # Orbax's own `check_for_errors` clears the error, after which its thread would delete the older checkpoint.
        if self._pending_step is not None and not self._orbax_manager.is_saving_in_progress():
            self.wait_for_save()

    def restore_checkpoint(
        self, step: int, *, params: PyTree, opt_state: PyTree, objective_state: PyTree
    ) -> tuple[PyTree, PyTree, PyTree]:
        """Returns `(params, opt_state, objective_state)` of `step`. Each tree is a `target_tree` of `restore_item`."""
        step_directory = self._workdir.get_step_directory(step)
        return (
            restore_item(step_directory, PARAMS_ITEM_NAME, params),
            restore_item(step_directory, _OPT_STATE_ITEM_NAME, opt_state),
            restore_item(step_directory, _OBJECTIVE_STATE_ITEM_NAME, objective_state),
        )

    @contextlib.contextmanager
    def _translate_write_errors(self, step: int) -> Iterator[None]:
        """Converts an I/O error in the save of `step` to `UserError`, after removing the partial checkpoint."""
        try:
            yield
        except Exception as error:
            if not (error_reason := _get_io_error_reason(error)):
                raise
            # Closing joins Orbax's commit thread, which may still be writing and then raises the same failure again.
            orbax_manager, self._orbax_manager = self._orbax_manager, None
            if orbax_manager is not None:
                with contextlib.suppress(Exception):
                    orbax_manager.close()
            self._remove_temporary_directories()
            saved_steps = self._workdir.list_checkpoint_steps()
            failed_operation = (
                "remove an expired checkpoint" if step in saved_steps else f"write the checkpoint of step {step}"
            )
            checkpoint_status = (
                f"The checkpoint of step {saved_steps[-1]} is intact" if saved_steps else "No checkpoint was saved"
            )
            raise UserError(
                f"cannot {failed_operation} in {self._workdir.checkpoints_directory}: {error_reason}. "
                f"{checkpoint_status}: free disk space, then rerun the command to resume."
            ) from None

    def _remove_temporary_directories(self) -> None:
        """Removes expired checkpoints, and partial checkpoints, whose names have a suffix after the step."""
        root_directory = self._workdir.checkpoints_directory
        for temporary_directory in [root_directory / _TRASH_DIRECTORY_NAME, *root_directory.glob("[0-9]*.*")]:
            shutil.rmtree(temporary_directory, ignore_errors=True)


def restore_item(step_directory: Path, item_name: str, target_tree: PyTree) -> PyTree:
    """Restores the item `item_name` of a checkpoint, independently of the device mesh at save time.

    Args:
        step_directory: The checkpoint's directory.
        item_name: The stored name of the item.
        target_tree: A tree of arrays or `jax.ShapeDtypeStruct`s with shardings, returned as is if it has no leaves.

    Returns:
        A tree with the structure, dtypes and shardings of `target_tree`.
    """
    specs_by_name = {
        leaf_name: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding)
        for leaf_name, leaf in _flatten_with_names(target_tree).items()
    }
    if not specs_by_name:
        return target_tree
    ocp = _import_orbax()
    restore_args = ocp.args.Composite(**{item_name: ocp.args.StandardRestore(specs_by_name)})
    with contextlib.closing(ocp.Checkpointer(ocp.CompositeCheckpointHandler())) as checkpointer:
        try:
            arrays_by_name = checkpointer.restore(step_directory, restore_args)[item_name]
        except Exception as error:  # Orbax and TensorStore have no common exception class
            raise UserError(
                f"cannot read the checkpoint {step_directory}; if it is damaged, delete it to use the previous "
                f"checkpoint: {str(error)[:300]}"
            ) from None
    return jax.tree.unflatten(
        jax.tree.structure(target_tree), [arrays_by_name[leaf_name] for leaf_name in specs_by_name]
    )


def _create_orbax_manager(checkpoints_directory: Path, *, is_async: bool) -> Any:
    ocp = _import_orbax()
    manager_options = ocp.CheckpointManagerOptions(
        max_to_keep=MAX_CHECKPOINT_COUNT,
        todelete_subdir=_TRASH_DIRECTORY_NAME,
        enable_async_checkpointing=is_async,
        async_options=ocp.AsyncOptions(timeout_secs=_SAVE_TIMEOUT_SECONDS),
        save_root_metadata=False,
        lightweight_initialize=True,  # damaged metadata in an older checkpoint must not prevent a save
    )
    return ocp.CheckpointManager(checkpoints_directory, options=manager_options)


def _import_orbax() -> Any:
    # Orbax logs internal warnings, and a traceback for each error that it also raises.
    logging.getLogger("absl").setLevel(logging.CRITICAL)
    import orbax.checkpoint

    return orbax.checkpoint


def _flatten_with_names(tree: PyTree) -> dict[str, Any]:
    """Returns the leaves of `tree`, in order, under unique names that are independent of how optax nests its states.

    A name is the field name followed by the dictionary key, if any: `mu.postfix`, `count`. Later leaves with the same
    name are numbered: `count.1`, `count.2`.
    """
    leaves_by_name: dict[str, Any] = {}
    name_counts: collections.Counter[str] = collections.Counter()
    for key_path, leaf in jax.tree.leaves_with_path(tree):
        key_count = 2 if isinstance(key_path[-1], jax.tree_util.DictKey) else 1
        base_name = jax.tree_util.keystr(key_path[-key_count:], simple=True, separator=".").replace("/", ".")
        leaf_name = base_name
        while leaf_name in leaves_by_name:
            name_counts[base_name] += 1
            leaf_name = f"{base_name}.{name_counts[base_name]}"
        leaves_by_name[leaf_name] = leaf
    return leaves_by_name


def _get_io_error_reason(error: BaseException) -> str | None:
    """Returns the operating system's message for the I/O error that caused `error`, or None for any other cause."""
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno)
    if match := _TENSORSTORE_ERRNO_PATTERN.search(str(error)):  # TensorStore raises ValueError
        return os.strerror(int(match[1]))
    causes = error.exceptions if isinstance(error, BaseExceptionGroup) else [error.__cause__ or error.__context__]
    reasons = (_get_io_error_reason(cause) for cause in causes if cause)
    return next(filter(None, reasons), None)
