"""Tests of content fingerprints, including the values that stored files depend on."""

import dataclasses

from jaxsyn.storage.fingerprint import compute_fingerprint, compute_source_fingerprint


def test_compute_fingerprint_ignores_key_order():
    expected_fingerprint = compute_fingerprint({"a": 1, "b": 2})
    assert compute_fingerprint({"b": 2, "a": 1}) == expected_fingerprint
    assert compute_fingerprint({"a": 2, "b": 1}) != expected_fingerprint


def test_compute_fingerprint_uses_only_field_names_and_values_of_dataclass():
    original_class = dataclasses.make_dataclass("Original", ["text", "seed"])
    reordered_class = dataclasses.make_dataclass("Reordered", ["seed", "text"])
    renamed_field_class = dataclasses.make_dataclass("Original", ["content", "seed"])
    expected_fingerprint = compute_fingerprint({"text": "a", "seed": 1})
    assert compute_fingerprint(original_class("a", 1)) == expected_fingerprint
    assert compute_fingerprint(reordered_class(1, "a")) == expected_fingerprint
    assert compute_fingerprint(original_class("b", 1)) != expected_fingerprint
    assert compute_fingerprint(renamed_field_class("a", 1)) != expected_fingerprint


def test_fingerprints_match_earlier_releases(tmp_path):
    (tmp_path / "rows.json").write_text("x")
    assert compute_fingerprint("ї", {"text": "a", "seed": 1}, {"b": (1, 2.5), "a": None}) == "e439840d2e027de3"
    assert compute_source_fingerprint(tmp_path) == "9d366d704814427f"
    assert compute_source_fingerprint(tmp_path / "rows.json") == "2d711642b726b044"
    assert compute_source_fingerprint("owner/name") == "d16dad39354324d9"


def test_compute_source_fingerprint_depends_only_on_visible_content(tmp_path):
    for directory_name, file_content in [("original", "x"), ("copy", "x"), ("modified", "y")]:
        (tmp_path / directory_name).mkdir()
        (tmp_path / directory_name / "rows.json").write_text(file_content)
    (tmp_path / "copy" / ".hidden").write_text("z")
    expected_fingerprint = compute_source_fingerprint(tmp_path / "original")
    assert compute_source_fingerprint(tmp_path / "copy") == expected_fingerprint
    assert compute_source_fingerprint(tmp_path / "modified") != expected_fingerprint
