"""Tests of saving, retention, restoring and write errors of Orbax checkpoints."""

import json
import shutil
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxsyn.checkpointing.manager import CheckpointManager, restore_item
from jaxsyn.checkpointing.workdir import Workdir
from jaxsyn.errors import UserError
from tests.helpers.file_limits import limit_file_size

POSTFIX = np.random.default_rng(0).random((500, 500), np.float32)
MAX_FILE_BYTES = POSTFIX.nbytes // 2


@pytest.fixture
def workdir(tmp_path):
    return Workdir(tmp_path)


@pytest.fixture
def params():
    return {"postfix": jnp.array(POSTFIX)}


def save_params(manager, step, params):
    manager.save_checkpoint(step, example_count=4 * step, params=params, opt_state=(), objective_state={})


def restore_postfix(workdir, step):
    return restore_item(workdir.get_step_directory(step), "weights", {"postfix": jnp.asarray(POSTFIX)})["postfix"]


def list_file_names(parent_directory):
    return sorted(file_path.name for file_path in parent_directory.iterdir())


def create_indexed_opt_state(optimizer, params):
    """Returns an optimizer state in which each leaf is filled with its index, so that all leaves differ."""
    leaves, tree_structure = jax.tree.flatten(optimizer.init(params))
    return tree_structure.unflatten(
        jnp.asarray(np.full(leaf.shape, leaf_index, leaf.dtype)) for leaf_index, leaf in enumerate(leaves)
    )


def test_checkpoint_preserves_every_optimizer_leaf(workdir):
    params = {"layers/q_proj/lora_A": jnp.ones((2, 3))}
    optimizer = optax.chain(optax.adamw(optax.linear_schedule(1, 0, 10)), optax.ema(0.9))  # 3 leaves named `count`
    expected = (params, create_indexed_opt_state(optimizer, params), {"reference_logps": jnp.arange(4.0)})
    trees_by_argument = dict(zip(("params", "opt_state", "objective_state"), expected, strict=True))
    with CheckpointManager(workdir) as manager:
        manager.save_checkpoint(1, example_count=4, **trees_by_argument)
        manager.wait_for_save()
        actual = manager.restore_checkpoint(1, **jax.tree.map(jnp.zeros_like, trees_by_argument))
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def test_checkpoint_uses_released_item_and_leaf_names(workdir):
    params = {"layers/q_proj/lora_A": jnp.ones((2, 3))}
    opt_state = optax.adamw(optax.linear_schedule(1, 0, 10)).init(params)
    with CheckpointManager(workdir) as manager:
        objective_state = {"reference_logps": jnp.zeros(4)}
        manager.save_checkpoint(
            3, example_count=12, params=params, opt_state=opt_state, objective_state=objective_state
        )
    step_directory = workdir.get_step_directory(3)
    actual_names = {}
    for metadata_path in step_directory.glob("*/_METADATA"):
        leaf_entries = json.loads(metadata_path.read_text())["tree_metadata"].values()
        actual_names[metadata_path.parent.name] = {leaf_entry["key_metadata"][0]["key"] for leaf_entry in leaf_entries}
    assert actual_names == {
        "weights": {"layers.q_proj.lora_A"},
        "optimiser": {"count", "count.1", "mu.layers.q_proj.lora_A", "nu.layers.q_proj.lora_A"},
        "memory": {"reference_logps"},
    }
    progress = json.loads((step_directory / "progress" / "metadata").read_text())
    assert progress == {"format_version": 1, "step": 3, "examples": 12}


@pytest.mark.parametrize("is_async", [True, False])
def test_manager_retains_last_two_checkpoints_of_donated_params(workdir, params, is_async):
    negate_params = jax.jit(lambda tree: jax.tree.map(jnp.negative, tree), donate_argnums=0)
    with CheckpointManager(workdir, is_async=is_async) as manager:
        for step in (1, 2, 3):
            save_params(manager, step, params)
            params = negate_params(params)
    assert list_file_names(workdir.checkpoints_directory) == ["2", "3"]
    np.testing.assert_array_equal(restore_postfix(workdir, 2), -POSTFIX)
    np.testing.assert_array_equal(restore_postfix(workdir, 3), POSTFIX)


def test_manager_removes_partial_directories_of_killed_process(workdir, params):
    with CheckpointManager(workdir) as manager:
        save_params(manager, 2, params)
    for directory_name in ("3.orbax-checkpoint-tmp", "7.orbax-checkpoint-tmp", "1.old", "trash/1"):
        shutil.copytree(workdir.get_step_directory(2), workdir.checkpoints_directory / directory_name)
    assert workdir.list_checkpoint_steps() == [2]
    with CheckpointManager(workdir) as manager:
        save_params(manager, 3, params)
    assert list_file_names(workdir.checkpoints_directory) == ["2", "3"]


def poll_for_errors(manager):
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        manager.check_for_errors()
        time.sleep(0.001)
    pytest.fail("check_for_errors did not raise UserError within 60 seconds")


@pytest.mark.parametrize(
    ("is_async", "detect_failure"),
    [
        pytest.param(True, CheckpointManager.wait_for_save, id="wait"),
        pytest.param(True, poll_for_errors, id="poll"),
        pytest.param(True, lambda _: None, id="exit"),
        pytest.param(False, lambda _: pytest.fail("save_checkpoint did not raise UserError"), id="synchronous"),
    ],
)
def test_failed_write_preserves_previous_checkpoints(workdir, params, caplog, is_async, detect_failure):
    with CheckpointManager(workdir) as manager:
        save_params(manager, 1, params)
        save_params(manager, 2, params)
    with (
        pytest.raises(UserError, match=r"step 3 in .*File too large.*step 2 is intact"),
        limit_file_size(MAX_FILE_BYTES),
        CheckpointManager(workdir, is_async=is_async) as manager,
    ):
        save_params(manager, 3, params)
        detect_failure(manager)
    assert "Traceback" not in caplog.text
    assert list_file_names(workdir.checkpoints_directory) == ["1", "2"]
    np.testing.assert_array_equal(restore_postfix(workdir, 2), POSTFIX)


@pytest.mark.parametrize("max_file_bytes", [0, 100])
def test_failed_metadata_write_raises_user_error(workdir, params, max_file_bytes):
    with CheckpointManager(workdir) as manager:
        save_params(manager, 1, params)
    with (
        pytest.raises(UserError, match=r"step 2 in .*File too large.*step 1 is intact"),
        limit_file_size(max_file_bytes),
        CheckpointManager(workdir, is_async=True) as manager,
    ):
        save_params(manager, 2, params)
    assert workdir.list_checkpoint_steps() == [1]


def test_failed_pending_save_preserves_training_error(workdir, params, monkeypatch):
    monkeypatch.setattr(CheckpointManager, "check_for_errors", lambda self: None)
    with (
        pytest.raises(UserError, match=r"(?s)non-finite loss.*File too large.*No checkpoint was saved"),
        limit_file_size(MAX_FILE_BYTES),
        CheckpointManager(workdir, is_async=True) as manager,
    ):
        save_params(manager, 1, params)
        raise UserError("non-finite loss")


def test_failed_retention_reports_new_checkpoint_as_intact(workdir, params):
    with CheckpointManager(workdir, is_async=False) as manager:
        save_params(manager, 1, params)
        save_params(manager, 2, params)
        (workdir.checkpoints_directory / "trash").touch()  # a file, so that creating the directory fails
        with pytest.raises(UserError, match=r"cannot remove an expired checkpoint.*step 3 is intact"):
            save_params(manager, 3, params)


def test_restore_item_reports_damaged_checkpoint(workdir, params):
    with CheckpointManager(workdir) as manager:
        save_params(manager, 1, params)
    (workdir.get_step_directory(1) / "weights" / "manifest.ocdbt").write_bytes(b"")
    with pytest.raises(UserError, match=r"cannot read the checkpoint .*delete it"):
        restore_postfix(workdir, 1)
