"""Tests of the disk caches, including their compatibility with the files of earlier releases."""

from jaxsyn.storage.result_cache import RequestCache, ResultCache


def test_request_cache_reads_file_of_earlier_release(tmp_path):
    entry_path = tmp_path / "v1" / "d885d60a380314a4bc262bb6f63023b2ed28c784bc39604537a068833d8783cc.json"
    entry_path.parent.mkdir()
    entry_path.write_text('{"text": "A"}')
    assert RequestCache(tmp_path).get_entry(["http://127.0.0.1:8080/v1", "m", None, "a", None]) == {"text": "A"}


def test_request_cache_defaults_to_xdg_cache_home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    RequestCache().put_entry("request", {"text": "A"})
    assert RequestCache(tmp_path / "jaxsyn" / "llm").get_entry("request") == {"text": "A"}


def test_result_cache_reads_file_of_earlier_release(tmp_path):
    cache_path = tmp_path / "cache-v1" / "verdicts-7066b44d13b7836f.jsonl"
    cache_path.parent.mkdir()
    cache_path.write_text('\n["0eb5b8d6f81bc677", "cached"]')
    cache = ResultCache(tmp_path, "verdicts", ["nli:model", "abc"])
    assert cache.get_or_compute_results(lambda inputs: ["computed"] * len(inputs), ["a", "b"]) == ["cached", "computed"]


def test_result_cache_computes_only_unique_uncached_inputs(tmp_path):
    computed_batches = []

    def uppercase_inputs(inputs):
        computed_batches.append(inputs)
        return [input_text.upper() for input_text in inputs]

    for _ in range(2):
        cache = ResultCache(tmp_path, "results")
        actual_results = cache.get_or_compute_results(
            uppercase_inputs, ["a", "b", "a"], is_cacheable=lambda computed_result: computed_result != "B"
        )
        assert actual_results == ["A", "B", "A"]
    assert computed_batches == [["a", "b"], ["b"]]


def test_result_cache_skips_truncated_line(tmp_path):
    ResultCache(tmp_path, "results").add_result("a", 1)
    with next(tmp_path.rglob("*.jsonl")).open("a") as cache_file:
        cache_file.write('\n["b", ')
    ResultCache(tmp_path, "results").add_result("c", 3)
    assert ResultCache(tmp_path, "results").results_by_key == {"a": 1, "c": 3}
