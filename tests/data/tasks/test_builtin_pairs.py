"""Tests of the built-in preference pairs."""

from jaxsyn.data.tasks.builtin_pairs import generate_builtin_pairs


def test_builtin_pairs_choose_faithful_summary_without_length_bias():
    pairs = generate_builtin_pairs(400, seed=0)
    assert pairs[:10] == generate_builtin_pairs(10, seed=0) != generate_builtin_pairs(10, seed=1)
    assert len({pair.prompt for pair in pairs}) == 400
    pairs_with_description = [pair for pair in pairs if ", " in pair.chosen]
    assert all(pair.chosen.split(", ")[1] in pair.prompt.context for pair in pairs_with_description)
    assert not any(pair.rejected.split(", ")[1] in pair.prompt.context for pair in pairs)
    assert 160 < len(pairs_with_description) < 240
    assert 0.3 < sum(len(pair.chosen) < len(pair.rejected) for pair in pairs) / len(pairs) < 0.65
