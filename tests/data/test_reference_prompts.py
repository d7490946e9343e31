"""Tests of SynTra's reference prompts."""

from jaxsyn.data.reference_prompts import read_reference_prompts


def test_squad_reference_prompts_have_paper_proportions_in_any_prefix(squad_file):
    prompts = read_reference_prompts(squad_file, seed=0)
    for cycle_count in (1, 7, 20):
        prompt_texts = [prompt.text for prompt in prompts[: 10 * cycle_count]]
        suffixes = ("?", "your reasoning", "justify your steps")
        suffix_counts = [sum(prompt_text.endswith(suffix) for prompt_text in prompt_texts) for suffix in suffixes]
        assert suffix_counts == [5 * cycle_count, 2 * cycle_count, 3 * cycle_count]
    assert {prompt.context for prompt in prompts} == {"c"}


def test_builtin_reference_prompts_are_shuffled_by_seed():
    prompts = read_reference_prompts("builtin", 0)
    assert len(set(prompts)) == 64
    assert prompts == read_reference_prompts("builtin", 0) != read_reference_prompts("builtin", 1)
    assert set(prompts) == set(read_reference_prompts("builtin", 1))
    assert all(25 <= len(prompt.context.split()) <= 60 for prompt in prompts if prompt.context)
