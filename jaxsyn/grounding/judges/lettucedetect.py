"""A judge that runs a LettuceDetect model, which classifies each token of a response as supported or not.

The input format is that of the lettucedetect package, version 0.2.3, for English and a context of one passage.
"""

import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence

import numpy as np

from jaxsyn.data import evidence, prompts
from jaxsyn.data.types import Prompt
from jaxsyn.errors import UserError
from jaxsyn.grounding.verdicts import Claim, Span, Verdict

DEFAULT_LETTUCEDETECT_MODEL = "KRLabsOrg/lettucedect-base-modernbert-en-v1"  # the Hub id has this spelling
UNSUPPORTED_PROBABILITY_THRESHOLD = 0.5
_UNSUPPORTED_CLASS_INDEX = 1
_MAX_INPUT_TOKENS = 4096  # the training length, although ModernBERT has 8,192 positions
_MIN_AVAILABLE_FRACTION = 0.25  # of the input tokens, which must remain for the context and the response
_OVERLAP_FRACTION = 0.125  # of a window, so that a sentence at a boundary is complete in one of the two windows
_WINDOWS_PER_CALL = 64
_ENGLISH_MODEL_PATTERN = re.compile(r"-en(-v\d+)?/?$")

# The text before and after the context. These strings are the model's input format.
_QUESTION_PREFIX = (
    "Briefly answer the following question:\n{query}\n"
    "Bear in mind that your response should be strictly based on the following 1 passages:\npassage 1: "
)
_QUESTION_SUFFIX = (
    "\nIn case the passages do not contain the necessary information to answer the question, please reply with: "
    '"Unable to answer based on given passages."\noutput:'
)
_SUMMARY_PREFIX = "Summarize the following text:\npassage 1: "
_SUMMARY_SUFFIX = "\noutput:"
# The queries that `make_claim` derives for a row with a document and no question.
_SUMMARY_QUERIES = frozenset(
    evidence.split_context_and_query(prompt)[1]
    for prompt in (prompts.build_summary_prompt("text"), Prompt.from_text("text", context="text"))
)


@dataclasses.dataclass(frozen=True)
class _EncodedClaim:
    """The untruncated model input of a claim.

    Attributes:
        token_ids: The prompt and the response, encoded as a pair with special tokens.
        context_range: The indices of the context's tokens in `token_ids`.
        response_range: The indices of the response's tokens in `token_ids`.
        response_offsets: The start and end character offsets of each response token in the response.
    """

    token_ids: list[int]
    context_range: range
    response_range: range
    response_offsets: list[tuple[int, int]]

    @property
    def fixed_token_count(self) -> int:
        """The number of tokens that every window has: the special tokens, the template and the query."""
        return len(self.token_ids) - len(self.context_range) - len(self.response_range)


@dataclasses.dataclass(frozen=True)
class _Window:
    """One model input, with a part of the context and a segment of the response.

    Attributes:
        token_ids: The input tokens.
        input_slice: The location of the segment in `token_ids`.
        response_slice: The location of the segment among the response's tokens.
    """

    token_ids: list[int]
    input_slice: slice
    response_slice: slice


class LettuceDetectJudge:
    """A judge that flags each response token that no window of the context supports."""

    def __init__(self, model_name: str = DEFAULT_LETTUCEDETECT_MODEL, *, dtype: str = "auto") -> None:
        """Loads the Hub id or directory `model_name`. `dtype` is the argument of `load_encoder`.

        Raises:
            UserError: If the model cannot be loaded, or is not a token classifier with two classes.
        """
        from jaxsyn.inference.encoder import load_encoder

        self.name = f"lettucedetect:{model_name}"
        self._encoder = load_encoder(model_name, head="token", dtype=dtype)
        if (label_count := len(self._encoder.id2label)) != 2:
            raise UserError(
                f"{model_name} has {label_count} token classes, but a LettuceDetect model has 2: set "
                f"--judge=lettucedetect:MODEL to a model such as {DEFAULT_LETTUCEDETECT_MODEL}"
            )
        self._max_input_tokens = min(_MAX_INPUT_TOKENS, self._encoder.max_input_tokens)
        self._is_english_only = bool(_ENGLISH_MODEL_PATTERN.search(model_name))

    def judge(self, claims: Sequence[Claim]) -> list[Verdict]:
        """Returns one verdict per claim, whose probability is the maximum over the response's tokens."""
        verdicts_by_index: dict[int, Verdict] = {}
        offsets_by_index: dict[int, list[tuple[int, int]]] = {}
        probabilities_by_index: dict[int, np.ndarray] = {}

        def iterate_indexed_windows() -> Iterator[tuple[int, _Window]]:
            for claim_index, claim in enumerate(claims):
                encoded_claim = self._encode_claim(claim)
                if error_message := self._find_input_error(claim, encoded_claim):
                    verdicts_by_index[claim_index] = Verdict(None, error=error_message)
                    continue
                offsets_by_index[claim_index] = encoded_claim.response_offsets
                probabilities_by_index[claim_index] = np.ones(len(encoded_claim.response_range))
                yield from ((claim_index, window) for window in _make_windows(encoded_claim, self._max_input_tokens))

        indexed_windows = iterate_indexed_windows()  # lazy, so that memory does not grow with the total context length
        while window_batch := list(itertools.islice(indexed_windows, _WINDOWS_PER_CALL)):
            batch_logits = self._encoder.classify_tokens([window.token_ids for _, window in window_batch])
            for (claim_index, window), logits in zip(window_batch, batch_logits, strict=True):
                segment_probabilities = probabilities_by_index[claim_index][window.response_slice]
                window_probabilities = _compute_unsupported_probabilities(logits[window.input_slice])
                np.minimum(segment_probabilities, window_probabilities, out=segment_probabilities)
        for claim_index, probabilities in probabilities_by_index.items():
            response = claims[claim_index].response
            verdicts_by_index[claim_index] = _make_verdict(response, offsets_by_index[claim_index], probabilities)
        return [verdicts_by_index[claim_index] for claim_index in range(len(claims))]

    def _encode_claim(self, claim: Claim) -> _EncodedClaim:
        is_summary = not claim.query.strip() or claim.query in _SUMMARY_QUERIES
        prefix = _SUMMARY_PREFIX if is_summary else _QUESTION_PREFIX.format(query=claim.query)
        suffix = _SUMMARY_SUFFIX if is_summary else _QUESTION_SUFFIX
        # A batch of one pair, because the tokenizer treats an empty second text of a single pair as absent.
        encoding = self._encoder.tokenizer(
            [prefix + claim.context + suffix],
            [claim.response],
            split_special_tokens=True,
            return_offsets_mapping=True,
            verbose=False,
        )
        [offsets] = encoding["offset_mapping"]
        context_end_offset = len(prefix) + len(claim.context)
        context_indices = []
        response_indices = []
        for token_index, sequence_id in enumerate(encoding.sequence_ids()):
            start_offset, end_offset = offsets[token_index]
            if sequence_id == 1:
                response_indices.append(token_index)
            elif sequence_id == 0 and end_offset > len(prefix) and start_offset < context_end_offset:
                context_indices.append(token_index)
        return _EncodedClaim(
            token_ids=encoding["input_ids"][0],
            context_range=_convert_to_range(context_indices),
            response_range=_convert_to_range(response_indices),
            response_offsets=[offsets[token_index] for token_index in response_indices],
        )

    def _find_input_error(self, claim: Claim, encoded_claim: _EncodedClaim) -> str:
        """Returns the reason why `claim` cannot be judged, or "" if it can."""
        if self._is_english_only and (_is_mostly_non_ascii(claim.response) or _is_mostly_non_ascii(claim.context)):
            return f"{self.name} reads only English, but the context or the response is not in the Latin script"
        max_fixed_token_count = int((1 - _MIN_AVAILABLE_FRACTION) * self._max_input_tokens)
        requires_windows = len(encoded_claim.token_ids) > self._max_input_tokens
        if requires_windows and encoded_claim.fixed_token_count > max_fixed_token_count:
            return (
                f"the query and the prompt template have {encoded_claim.fixed_token_count:,} tokens, but {self.name} "
                f"accepts {max_fixed_token_count:,}: move the query's documents to the context"
            )
        return ""


def _make_windows(encoded_claim: _EncodedClaim, max_input_tokens: int) -> Iterator[_Window]:
    """Yields inputs of at most `max_input_tokens` that pair each response token with each context token.

    A claim that fits has one window. Otherwise the response is split only if it exceeds half of the available tokens.
    """
    token_ids = encoded_claim.token_ids
    context_range = encoded_claim.context_range
    response_range = encoded_claim.response_range
    if not response_range:
        return
    available_token_count = max_input_tokens - encoded_claim.fixed_token_count
    max_segment_length = max(available_token_count // 2, available_token_count - len(context_range), 1)
    segment_length = min(len(response_range), max_segment_length)
    window_length = min(len(context_range), available_token_count - segment_length)
    stride = max(window_length - int(_OVERLAP_FRACTION * window_length), 1)
    last_window_start = context_range.stop - window_length  # the last window has the full length too
    for window_start in [*range(context_range.start, last_window_start, stride), last_window_start]:
        prompt_ids = [
            *token_ids[: context_range.start],
            *token_ids[window_start : window_start + window_length],
            *token_ids[context_range.stop : response_range.start],
        ]
        for segment_start in range(0, len(response_range), segment_length):
            response_slice = slice(segment_start, segment_start + segment_length)
            segment_ids = [token_ids[token_index] for token_index in response_range[response_slice]]
            input_slice = slice(len(prompt_ids), len(prompt_ids) + len(segment_ids))
            yield _Window([*prompt_ids, *segment_ids, *token_ids[response_range.stop :]], input_slice, response_slice)


def _compute_unsupported_probabilities(logits: np.ndarray) -> np.ndarray:
    """Returns the softmax probability of the unsupported class, with shape (length,), from `logits` (length, 2)."""
    return np.exp(logits[:, _UNSUPPORTED_CLASS_INDEX] - np.logaddexp.reduce(logits, axis=1))


def _make_verdict(response: str, token_offsets: Sequence[tuple[int, int]], probabilities: np.ndarray) -> Verdict:
    """Returns the verdict with a span for each run of unsupported tokens. Tokens with no characters are ignored."""
    span_offsets: list[tuple[int, int]] = []
    max_probability = 0.0
    is_previous_unsupported = False
    for (start_offset, end_offset), probability in zip(token_offsets, probabilities.tolist(), strict=True):
        if start_offset == end_offset:
            continue
        max_probability = max(max_probability, probability)
        is_unsupported = probability > UNSUPPORTED_PROBABILITY_THRESHOLD
        if is_unsupported:
            # The byte tokens of one character have the same offsets, so separate runs can overlap.
            extends_span = is_previous_unsupported or (span_offsets and start_offset < span_offsets[-1][1])
            span_start = span_offsets.pop()[0] if extends_span else start_offset
            span_offsets.append((span_start, end_offset))
        is_previous_unsupported = is_unsupported
    spans = tuple(Span(response[start:end], start, end) for start, end in span_offsets)
    return Verdict(bool(spans), spans, probability=max_probability)


def _convert_to_range(consecutive_indices: Sequence[int]) -> range:
    return range(consecutive_indices[0], consecutive_indices[-1] + 1) if consecutive_indices else range(0)


def _is_mostly_non_ascii(text: str) -> bool:
    """Returns whether most letters of `text` are outside ASCII, which holds for no language in the Latin script."""
    letters = "".join(filter(str.isalpha, text))
    return 2 * len(letters.encode("ascii", "ignore")) < len(letters)
