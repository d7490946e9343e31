"""Selection of the examples that every system can answer, and cached generation of each system's replies."""

import dataclasses
import gc
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxsyn import progress
from jaxsyn.data.tasks.custom import CustomTask
from jaxsyn.data.types import Example, Reply
from jaxsyn.errors import UserError
from jaxsyn.evaluation.endpoint_system import EndpointSystem
from jaxsyn.evaluation.systems import EvaluatedSystem, LoggedSystem, get_local_systems
from jaxsyn.grounding import judges
from jaxsyn.grounding.verdicts import Judge
from jaxsyn.inference.sampling_params import Sampling
from jaxsyn.storage.fingerprint import compute_fingerprint
from jaxsyn.storage.result_cache import ResultCache
from jaxsyn.system import System

logger = logging.getLogger(__name__)

Examples = Sequence[Example] | CustomTask
ReplyGetter = Callable[[int, Example], Reply]  # returns one system's reply to an example with its index

_CHANGED_ROW_REPLY = Reply("", "error", 0, error="the row changed during the evaluation")


@dataclasses.dataclass(frozen=True)
class SelectedTask:
    """A task without its over-length prompts. Iteration yields each remaining example after its index.

    Attributes:
        name: The task's name.
        examples: All examples of the task.
        skipped_indices: The indices of the prompts that exceed a local model's context length.
    """

    name: str
    examples: Examples
    skipped_indices: frozenset[int]

    def __len__(self) -> int:
        return len(self.examples) - len(self.skipped_indices)

    def __iter__(self) -> Iterator[tuple[int, Example]]:
        example_count = 0
        for example_index, example in enumerate(self.examples):
            example_count += 1
            if example_index not in self.skipped_indices:
                yield example_index, example
        if example_count < len(self.examples):  # a `CustomTask` reads its file again, and a log can be rotated
            raise UserError(
                f"the data of the task {self.name} shrank from {len(self.examples):,} to {example_count:,} rows during "
                "the evaluation; evaluate a copy of the file"
            )


def select_examples(task_name: str, examples: Examples, systems: Sequence[EvaluatedSystem]) -> SelectedTask:
    """Validates `examples` for `systems`, and skips a prompt for all systems if it is too long for one."""
    if not len(examples):
        raise UserError(f"the task {task_name} has no examples")
    local_systems = get_local_systems(systems)
    skipped_indices = set()
    is_logged_only = all(isinstance(system, LoggedSystem) for system in systems)
    # A `CustomTask` has validated its rows, all of which have the same response columns.
    checked_count = 1 if is_logged_only and isinstance(examples, CustomTask) else None
    for example_index, example in enumerate(itertools.islice(examples, checked_count)):
        source_location = example.source_location or task_name
        for system in systems:
            if isinstance(system, EndpointSystem):
                system.check_prompt(example.prompt, source_location)
            elif isinstance(system, LoggedSystem) and system.label not in dict(example.logged_replies):
                raise UserError(
                    f"{source_location}: the example has no logged reply {system.label!r}; "
                    f"read the task with CustomTask(..., response_columns=[{system.label!r}])"
                )
        try:
            if any(len(system.chat.encode_prompt(example.prompt)) >= system.max_length for system in local_systems):
                skipped_indices.add(example_index)
        except UserError as error:  # raised by the chat template
            raise UserError(f"{source_location}: {error}") from None
    if skipped_indices:
        max_length = min(system.max_length for system in local_systems)
        if len(skipped_indices) == len(examples):
            raise UserError(
                f"all {len(examples):,} prompts of {task_name} exceed the model's context length of "
                f"{max_length:,} tokens"
            )
        logger.warning(
            f"{task_name}: skipped {len(skipped_indices):,} of {len(examples):,} prompts "
            f"that exceed {max_length:,} tokens"
        )
    return SelectedTask(task_name, examples, frozenset(skipped_indices))


def collect_replies(
    system: EvaluatedSystem, tasks: Iterable[SelectedTask], sampling: Sampling, *, workdir: Path, judge: Judge | None
) -> ReplyGetter:
    """Generates the replies of `system` that are not cached in `workdir`, and returns a getter of its replies.

    Weights are loaded only on a cache miss, and are freed on return. The model of `judge` is loaded first, so that a
    failed download precedes generation. A failed request is not cached, so a rerun repeats it.
    """
    if isinstance(system, LoggedSystem):
        return lambda _, example: dict(example.logged_replies)[system.label]
    reply_cache = ResultCache(workdir, "replies", system.fingerprint_fields, sampling)
    failed_replies: dict[str, Reply] = {}
    generator = None
    for task in tasks:
        progress_description = f"{system.label}, {task.name}"
        missing_keys_by_index = {
            example_index: cache_key
            for example_index, example in task
            if (cache_key := _compute_cache_key(example_index, example)) not in reply_cache.results_by_key
        }
        if cached_count := len(task) - len(missing_keys_by_index):
            hint = "; if the served weights changed, use a new workdir" if isinstance(system, EndpointSystem) else ""
            logger.info(f"{progress_description}: {cached_count:,} of {len(task):,} responses are cached{hint}")
        if not missing_keys_by_index:
            continue
        if judge:
            judges.load_judge_model(judge)
        generator = generator or load_generator(system)
        prompts = (example.prompt for example_index, example in task if example_index in missing_keys_by_index)
        replies = generator.generate(prompts, sampling, prompt_indices=list(missing_keys_by_index))
        missing_count = len(missing_keys_by_index)
        with progress.create_progress_bar(missing_count, "reply", description=progress_description) as progress_bar:
            for cache_key, reply in zip(missing_keys_by_index.values(), replies, strict=True):
                if reply.error:
                    failed_replies[cache_key] = reply
                else:
                    reply_cache.add_result(cache_key, [reply.text, reply.finish, reply.prompt_tokens])
                progress_bar.update()
        del replies
    if generator and not isinstance(system, EndpointSystem):
        del generator
        gc.collect()  # jitted methods form reference cycles that retain the weights

    def get_reply(example_index: int, example: Example) -> Reply:
        cache_key = _compute_cache_key(example_index, example)
        cache_entry = reply_cache.results_by_key.get(cache_key)
        return Reply(*cache_entry) if cache_entry else failed_replies.get(cache_key, _CHANGED_ROW_REPLY)

    return get_reply


def load_generator(system: System | EndpointSystem) -> Any:
    """Returns the object that generates the replies of `system`. Only a local model imports JAX."""
    if isinstance(system, EndpointSystem):
        return system
    from jaxsyn.inference import loading

    return loading.load_model(system)


def _compute_cache_key(example_index: int, example: Example) -> str:
    # The key includes `example_index`, which seeds the example's sampling.
    return compute_fingerprint(example_index, example.prompt.get_cache_key())
