"""Generation of preference pairs from a model's samples on the user's prompts."""

import collections
import dataclasses
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxsyn.config.schema import GrpoConfig
from jaxsyn.data.rows.reader import RowReader
from jaxsyn.errors import UserError
from jaxsyn.grounding import judges, rewards, rollouts
from jaxsyn.grounding.cache_keys import get_cache_key
from jaxsyn.grounding.question_variants import VariantMixture
from jaxsyn.grounding.rewards import RewardFunction, RewardSpec, WeightedReward
from jaxsyn.grounding.rollouts import Rollout
from jaxsyn.grounding.verdicts import Judge
from jaxsyn.inference.sampling_params import Sampling
from jaxsyn.progress import create_progress_bar
from jaxsyn.records import reader, writers
from jaxsyn.records.resumable_writer import ResumableWriter
from jaxsyn.system import System
from jaxsyn.text.normalization import split_sentences
from jaxsyn.tokenization import template_support

if TYPE_CHECKING:
    from jaxsyn.inference.generator import TextGenerator

RANKINGS = ("reward", "context")
_MIN_REWARD_MARGIN = 0.1  # a smaller difference is mostly the judge's noise
_GROUPS_PER_REWARD_CALL = 16

PairRow = dict[str, Any]


def sample_prompt_pairs(
    system: System,
    source: str | Path,
    output: str | Path,
    *,
    sampling: Sampling,
    sample_count: int,
    ranking: str,
    reward_sources: Sequence[str | RewardFunction],
    judge: Judge | None,
    columns: Mapping[str, str] | None,
    max_prompt_count: int | None,
    no_evidence_probability: float,
) -> collections.Counter[str]:
    """Writes at most one pair per prompt of `source`, and returns the number of pairs of each variant.

    The arguments are those of `sampled_pairs.sample_pairs`.
    """
    if ranking not in RANKINGS:
        raise UserError(f"--ranking must be {' or '.join(RANKINGS)}, not {ranking!r}")
    if not 0 <= no_evidence_probability < 1:
        raise UserError(f"--no_evidence must be at least 0 and below 1, not {no_evidence_probability}")
    writers.check_output_path(output, [source])
    reward_specs = rewards.parse_reward_specs(reward_sources)
    judge = judge or judges.get_default_judge()
    uses_judge = ranking == "reward" and any(spec.function is None for spec in reward_specs)
    records = itertools.islice(reader.read_records(source, columns=columns), max_prompt_count)
    conversations = RowReader("generate").read_rows(records, source)
    if uses_judge or ranking == "context":
        conversations = rollouts.filter_rows_with_documents(conversations, str(source), "--columns")
    resume_key = {
        "system": system.fingerprint_fields,
        "sampling": sampling,
        "settings": [ranking, sample_count, columns, max_prompt_count, no_evidence_probability],
        "rewards": [[spec.name, spec.weight, spec.fingerprint] for spec in reward_specs],
        "judge": get_cache_key(judge) if uses_judge else None,
    }
    with ResumableWriter(output, resume_key=resume_key, input_sources=[source]) as pair_writer:
        start_index = pair_writer.completed_row_count
        if start_index < len(conversations):
            from jaxsyn.inference import loading

            if uses_judge:
                judges.load_judge_model(judge)
            generator = loading.load_model(system)
            inputs = map(Rollout.from_conversation, conversations[start_index:])
            if ranking == "context":
                pair_rows = _pair_by_context(generator, inputs, sampling, start_index)
            else:
                if uses_judge:
                    mixture = VariantMixture(GrpoConfig.changed_fact, no_evidence_probability, sampling.seed)
                    inputs = map(mixture.select_variant, inputs, itertools.count(start_index))
                groups = rollouts.sample_groups(
                    generator,
                    inputs,
                    sampling,
                    sample_count=sample_count,
                    start_index=start_index,
                )
                pair_rows = _pair_by_reward(groups, reward_specs, judge, sampling.max_new_tokens)
            for pair_row in create_progress_bar(len(conversations), "prompt", initial=start_index, items=pair_rows):
                pair_writer.add_row(pair_row)
        pair_counts = collections.Counter(row["variant"] for row in pair_writer.read_rows())
        if not pair_counts:
            raise UserError(
                f"no prompt has two complete samples that --ranking={ranking} separates, so {output} was not written: "
                f"increase --samples (currently {sample_count}) or --max_new_tokens ({sampling.max_new_tokens})"
            )
    return pair_counts


def _pair_by_reward(
    groups: Iterator[list[Rollout]], reward_specs: Sequence[RewardSpec], judge: Judge, max_new_tokens: int
) -> Iterator[PairRow | None]:
    """Yields, for each group, the samples with the highest and the lowest reward, or None if they are too close."""
    compute_rewards = WeightedReward(reward_specs, lambda: judge, max_new_tokens)
    while group_batch := list(itertools.islice(groups, _GROUPS_PER_REWARD_CALL)):
        group_batch = [list(filter(None, map(_remove_incomplete_sentence, group))) for group in group_batch]
        sample_rewards = iter(compute_rewards([sample for group in group_batch for sample in group]))
        for group in group_batch:
            scored_samples = [(reward, sample) for sample in group if (reward := next(sample_rewards)) is not None]
            scored_samples.sort(key=lambda scored_sample: scored_sample[0])
            if not scored_samples or scored_samples[-1][0] - scored_samples[0][0] < _MIN_REWARD_MARGIN:
                yield None
                continue
            (rejected_reward, rejected), (chosen_reward, chosen) = scored_samples[0], scored_samples[-1]
            yield _make_pair_row(chosen, rejected) | {
                "chosen_reward": chosen_reward,
                "rejected_reward": rejected_reward,
            }


def _pair_by_context(
    generator: "TextGenerator", inputs: Iterable[Rollout], sampling: Sampling, start_index: int
) -> Iterator[PairRow | None]:
    """Yields, for each input, the reply with its documents over the reply without them, as SSFO does."""
    inputs_to_generate, inputs_to_pair = itertools.tee(inputs)
    prompts = (prompt for rollout in inputs_to_generate for prompt in (rollout.prompt, rollout.prompt.remove_context()))
    replies = generator.generate(prompts, sampling, prompt_indices=itertools.count(2 * start_index))
    for rollout in inputs_to_pair:
        chosen, rejected = (_remove_incomplete_sentence(rollout.with_reply(next(replies))) for _ in range(2))
        yield _make_pair_row(chosen, rejected) if chosen and rejected and chosen.response != rejected.response else None


def _remove_incomplete_sentence(sample: Rollout) -> Rollout | None:
    """Ends a truncated sample at its last complete sentence, because DPO appends an end-of-turn token to it."""
    if not sample.is_truncated:
        return sample if sample.response.strip() else None
    sentences = split_sentences(sample.response)[:-1]
    if not sentences:
        return None
    return dataclasses.replace(sample, response=sample.response[: sentences[-1].end], is_truncated=False)


def _make_pair_row(chosen: Rollout, rejected: Rollout) -> PairRow:
    prompt = chosen.prompt
    messages = list(map(template_support.to_template_message, prompt.messages))
    if prompt.prefill:
        messages.append({"role": "assistant", "content": prompt.prefill})
    return {
        "prompt": messages,
        **({"tools": json.loads(prompt.tools_json)} if prompt.tools_json else {}),
        "chosen": chosen.response,
        "rejected": rejected.response,
        "context": prompt.context,
        "variant": chosen.variant,
    }
