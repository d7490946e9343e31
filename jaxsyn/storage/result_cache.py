"""Disk caches of results that are slow to compute or are billed by a remote service."""

import contextlib
import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from jaxsyn.storage import fingerprint

_REQUEST_CACHE_SUBDIRECTORY = "v1"
_RESULT_CACHE_SUBDIRECTORY = "cache-v1"


class RequestCache:
    """A per-user cache of LLM responses, with one file per request so that processes can share it without locks.

    Requests are stored only as hashes. Responses can contain the user's documents, so the files have mode 0600.
    """

    def __init__(self, cache_directory: str | Path | None = None) -> None:
        """Creates the cache in `cache_directory`, which defaults to `$XDG_CACHE_HOME/jaxsyn/llm`."""
        if not cache_directory:
            cache_home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
            cache_directory = Path(cache_home) / "jaxsyn" / "llm"
        self._cache_directory = Path(cache_directory).expanduser() / _REQUEST_CACHE_SUBDIRECTORY
        self._cache_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Detects a read-only directory before any request is billed.
        tempfile.TemporaryFile(dir=self._cache_directory).close()

    def get_entry(self, request: Any) -> dict[str, Any] | None:
        """Returns the entry of the JSON-serializable `request`, or None if it is missing or corrupt."""
        try:
            return json.loads(self._get_entry_path(request).read_bytes())
        except (FileNotFoundError, ValueError):
            return None

    def put_entry(self, request: Any, cache_entry: dict[str, Any]) -> None:
        """Atomically stores `cache_entry` for `request`."""
        # Unlike `atomic_write.open_file`, `NamedTemporaryFile` creates the file with mode 0600.
        with tempfile.NamedTemporaryFile("w", dir=self._cache_directory, suffix=".tmp", delete=False) as temporary_file:
            json.dump(cache_entry, temporary_file)
        Path(temporary_file.name).replace(self._get_entry_path(request))

    def _get_entry_path(self, request: Any) -> Path:
        canonical_json = json.dumps(request, sort_keys=True)
        digest = hashlib.sha256(canonical_json.encode()).hexdigest()
        return self._cache_directory / f"{digest}.json"


class ResultCache:
    """An append-only JSONL file of key-value pairs in a workdir. A killed process loses at most one entry.

    Attributes:
        results_by_key: The cached results, by key.
    """

    def __init__(self, workdir: Path, file_prefix: str, *cache_settings: Any) -> None:
        """Loads the cache file.

        Args:
            workdir: The directory that contains the cache's subdirectory.
            file_prefix: The prefix of the file name, such as "replies".
            *cache_settings: The settings that all results depend on. Their fingerprint is part of the file name.
        """
        file_name = f"{file_prefix}-{fingerprint.compute_fingerprint(*cache_settings)}.jsonl"
        self._cache_path = workdir / _RESULT_CACHE_SUBDIRECTORY / file_name
        self.results_by_key: dict[str, Any] = {}
        with contextlib.suppress(FileNotFoundError), self._cache_path.open("rb") as cache_file:
            for line in cache_file:
                with contextlib.suppress(ValueError):  # a truncated line is a cache miss
                    cache_key, cached_result = json.loads(line)
                    self.results_by_key[cache_key] = cached_result

    def add_result(self, cache_key: str, json_result: Any) -> None:
        """Appends the JSON-serializable `json_result` under `cache_key`."""
        self._cache_path.parent.mkdir(parents=True, exist_ok=True)
        with self._cache_path.open("a") as cache_file:
            # The leading newline terminates a truncated line.
            cache_file.write("\n" + json.dumps([cache_key, json_result]))
        self.results_by_key[cache_key] = json_result

    def get_or_compute_results(
        self,
        compute_results: Callable[[list[Any]], list[Any]],
        inputs: Sequence[Any],
        *,
        is_cacheable: Callable[[Any], bool] = lambda computed_result: True,
    ) -> list[Any]:
        """Returns one result per element of `inputs`, in order.

        Args:
            compute_results: Returns one result per input. It is called at most once, with the unique uncached inputs.
            inputs: The values whose fingerprints are the cache keys.
            is_cacheable: Returns whether to store a computed result.
        """
        cache_keys = [fingerprint.compute_fingerprint(input_value) for input_value in inputs]
        uncached_inputs = {
            cache_key: input_value
            for cache_key, input_value in zip(cache_keys, inputs, strict=True)
            if cache_key not in self.results_by_key
        }
        new_results = compute_results(list(uncached_inputs.values())) if uncached_inputs else []
        computed_results = dict(zip(uncached_inputs, new_results, strict=True))
        for cache_key, computed_result in computed_results.items():
            if is_cacheable(computed_result):
                self.add_result(cache_key, computed_result)
        return [
            computed_results[cache_key] if cache_key in computed_results else self.results_by_key[cache_key]
            for cache_key in cache_keys
        ]
