"""A judge whose model is loaded on first use."""

import threading
from collections.abc import Callable, Sequence

from jaxsyn.grounding.verdicts import Claim, Judge, Verdict


class DeferredJudge:
    """A judge whose name and cache key are available before its model is downloaded or loaded.

    Attributes:
        name: The name of the loaded judge.
        fingerprint: The fingerprint of the loaded judge, or None if it has none.
    """

    def __init__(self, name: str, create_judge: Callable[[], Judge], fingerprint: str | None = None) -> None:
        self.name = name
        self.fingerprint = fingerprint
        self._create_judge = create_judge
        self._loaded_judge: Judge | None = None
        self._load_lock = threading.Lock()  # the threads of a server share the default judge

    def load_model(self) -> Judge:
        """Returns the loaded judge. Only the first successful call loads the model."""
        with self._load_lock:
            if self._loaded_judge is None:
                self._loaded_judge = self._create_judge()
            return self._loaded_judge

    def judge(self, claims: Sequence[Claim]) -> list[Verdict]:
        """Returns the verdicts of the loaded judge."""
        return self.load_model().judge(claims)
