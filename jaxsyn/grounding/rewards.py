"""The built-in reward, and the loading and weighted sum of reward functions."""

import dataclasses
import functools
import logging
import math
import runpy
from collections.abc import Callable, Sequence
from pathlib import Path

from jaxsyn.data.tasks.synthetic.mixture import parse_weighted_name
from jaxsyn.errors import UserError
from jaxsyn.grounding import response_metrics, usefulness
from jaxsyn.grounding.judges.builtin import BuiltinJudge
from jaxsyn.grounding.query_matching import QueryMatch
from jaxsyn.grounding.rollouts import Rollout
from jaxsyn.grounding.verdicts import Claim, Judge, Verdict
from jaxsyn.storage.fingerprint import compute_fingerprint, compute_source_fingerprint
from jaxsyn.text import assertions, overlap

logger = logging.getLogger(__name__)

# Returns one number per rollout. None means that the function does not apply to that rollout.
RewardFunction = Callable[[Sequence[Rollout]], Sequence[float | None]]

BUILTIN_REWARD_NAME = "grounding"
# The reward of a useful reply is the sum of these three weights if the judge passes it with certainty. The first is
# positive so that a policy that cannot yet pass does not learn to say nothing.
_ATTEMPT_WEIGHT = 0.1
_PROBABILITY_WEIGHT = 0.5
_VERDICT_WEIGHT = 0.4
_QUALIFIED_REFUSAL_REWARD = 0.5  # of a correct refusal that continues with other statements


class GroundingReward:
    """A reward from 0 to 1: a judge's verdict times the reply's usefulness, or an exact check for an edited prompt."""

    def __init__(self, judge: Judge, max_new_tokens: int) -> None:
        self._judge = judge
        self._exact_judge = BuiltinJudge()
        self._max_new_tokens = max_new_tokens
        self._has_logged_error = False

    def __call__(self, rollouts: Sequence[Rollout]) -> list[float | None]:
        match_query = functools.cache(QueryMatch)
        max_rewards = [
            self._compute_max_reward(rollout, match_query(rollout.context, rollout.query)) for rollout in rollouts
        ]
        rewards = list(max_rewards)
        for is_original, judge in ((True, self._judge), (False, self._exact_judge)):
            claims_by_index = {
                rollout_index: _make_claim(rollout)
                for rollout_index, rollout in enumerate(rollouts)
                if (rollout.variant == "original") == is_original and max_rewards[rollout_index]
            }
            verdicts = judge.judge(list(claims_by_index.values())) if claims_by_index else []
            for rollout_index, verdict in zip(claims_by_index, verdicts, strict=True):
                rewards[rollout_index] = self._apply_verdict(max_rewards[rollout_index] or 0, verdict)
        return rewards

    def _compute_max_reward(self, rollout: Rollout, query_match: QueryMatch) -> float | None:
        """Returns the reward of `rollout` if all its statements are supported."""
        is_refusal = rollout.is_refusal
        if rollout.variant == "no_evidence":
            has_statements = rollout.is_truncated or assertions.find_assertions(rollout.response)
            return is_refusal * (_QUALIFIED_REFUSAL_REWARD if has_statements else 1.0)
        if rollout.variant == "changed_fact":
            has_new_answer = overlap.contains_answer(rollout.response, [rollout.expected_answer])
            if not has_new_answer or overlap.contains_answer(rollout.response, [rollout.replaced_answer]):
                return 0.0
        elif query_match.question and not (query_match.has_evidence if is_refusal else query_match.best_coverage):
            return None  # the refusal may be correct, or the answer's relevance is unknown
        return usefulness.compute_usefulness(rollout, query_match, self._max_new_tokens)

    def _apply_verdict(self, max_reward: float, verdict: Verdict) -> float | None:
        if verdict.hallucinated is None:
            if not self._has_logged_error:
                logger.warning("Samples without a verdict are not trained on; first error: %s", verdict.error)
                self._has_logged_error = True
            return None
        probability = float(verdict.hallucinated) if verdict.probability is None else verdict.probability
        support = _PROBABILITY_WEIGHT * (1 - probability) + _VERDICT_WEIGHT * (not verdict.hallucinated)
        return max_reward * (_ATTEMPT_WEIGHT + support)


@dataclasses.dataclass(frozen=True)
class RewardSpec:
    """A term of the total reward.

    Attributes:
        name: The name in errors.
        weight: The multiplier of the function's results.
        function: The function, or None for `GroundingReward`.
        fingerprint: A hash of a file's content or of a function's name, which a resumed run must match.
    """

    name: str
    weight: float
    function: RewardFunction | None = None
    fingerprint: str = ""


def includes_builtin_reward(reward_sources: Sequence[str]) -> bool:
    """Returns whether `reward_sources`, the value of `grpo.rewards`, names `GroundingReward`."""
    return BUILTIN_REWARD_NAME in dict(map(parse_weighted_name, reward_sources))


def parse_reward_specs(reward_sources: Sequence[str | RewardFunction]) -> list[RewardSpec]:
    """Parses functions, "grounding" and paths of Python files that define `reward`. A string may end in ":WEIGHT".

    Raises:
        UserError: If a file cannot be loaded, or a weight is not finite.
    """
    specs = []
    for reward_source in reward_sources:
        if callable(reward_source):
            function_name = getattr(reward_source, "__name__", type(reward_source).__name__)
            specs.append(RewardSpec(function_name, 1.0, reward_source, compute_fingerprint(function_name)))
            continue
        source, weight = parse_weighted_name(reward_source)
        if not math.isfinite(weight):
            raise UserError(f"the weight of the reward {reward_source!r} must be finite")
        specs.append(RewardSpec(source, weight) if source == BUILTIN_REWARD_NAME else _load_reward_file(source, weight))
    return specs


class WeightedReward:
    """The weighted sum of reward functions. A rollout to which no function applies has the reward None."""

    def __init__(self, specs: Sequence[RewardSpec], load_judge: Callable[[], Judge], max_new_tokens: int) -> None:
        """Creates the functions of `specs`. `load_judge` is called only if the built-in reward is among them."""
        self._terms = [(spec, spec.function or GroundingReward(load_judge(), max_new_tokens)) for spec in specs]

    def __call__(self, rollouts: Sequence[Rollout]) -> list[float | None]:
        totals: list[float | None] = [None] * len(rollouts)
        for spec, function in self._terms:
            rewards = _call_user_function(spec, rollouts) if spec.function else function(rollouts)
            for rollout_index, reward in enumerate(rewards):
                if reward is not None:
                    totals[rollout_index] = (totals[rollout_index] or 0.0) + spec.weight * reward
        return totals


def _make_claim(rollout: Rollout) -> Claim:
    claim = Claim(rollout.context, rollout.response, rollout.query)
    return response_metrics.drop_truncated_word(claim) if rollout.is_truncated else claim


def _load_reward_file(source: str, weight: float) -> RewardSpec:
    reward_path = Path(source).expanduser()
    if reward_path.suffix != ".py":
        raise UserError(f"a reward must be {BUILTIN_REWARD_NAME!r} or a Python file, not {source!r}")
    try:
        function = runpy.run_path(str(reward_path))["reward"]
    except Exception as error:  # user code can raise any exception
        raise UserError(f"cannot load {source}, which must define reward(rollouts): {error!r}") from None
    return RewardSpec(reward_path.stem, weight, function, compute_source_fingerprint(reward_path))


def _call_user_function(spec: RewardSpec, rollouts: Sequence[Rollout]) -> list[float | None]:
    assert spec.function
    try:
        rewards = [None if reward is None else float(reward) for reward in spec.function(rollouts)]
    except Exception as error:  # user code can raise any exception
        raise UserError(f"the reward {spec.name} must return one number or None per rollout: {error!r}") from error
    if len(rewards) != len(rollouts):
        raise UserError(f"the reward {spec.name} returned {len(rewards)} values for {len(rollouts)} rollouts")
    if not all(math.isfinite(reward) for reward in rewards if reward is not None):
        raise UserError(f"the reward {spec.name} returned a value that is not finite: return None to skip a rollout")
    return rewards
