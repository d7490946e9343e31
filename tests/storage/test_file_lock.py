"""Tests of the inter-process file lock."""

import pytest

from jaxsyn.errors import UserError
from jaxsyn.storage.file_lock import hold_lock


def test_hold_lock_is_exclusive_until_released(tmp_path):
    lock_path = tmp_path / "new" / ".lock"
    with pytest.raises(KeyboardInterrupt), hold_lock(lock_path, busy_message="first"):
        with pytest.raises(UserError, match="second"), hold_lock(lock_path, busy_message="second"):
            pass
        raise KeyboardInterrupt
    with hold_lock(lock_path, busy_message="third", delete_on_release=True):
        assert lock_path.exists()
    assert not lock_path.exists()
