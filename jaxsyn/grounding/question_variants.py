"""Edits of a prompt's documents whose correct reply is known without a judge: a changed fact, or no evidence."""

import dataclasses
import random
import re
from collections.abc import Callable

from jaxsyn.data import evidence
from jaxsyn.data.tasks.synthetic import random_values
from jaxsyn.grounding.entities import builtin
from jaxsyn.grounding.query_matching import QueryMatch
from jaxsyn.grounding.rollouts import Rollout
from jaxsyn.text import overlap
from jaxsyn.text.language import detect_language
from jaxsyn.text.lexicon import has_known_name

_RELATED_COVERAGE_RATIO = 0.6  # a sentence with this fraction of the best coverage may also hold the answer
_MAX_RELATED_SENTENCE_COUNT = 3
_MIN_REMAINING_WORD_COUNT = 10
_YEAR_PATTERN = re.compile(r"(?<![\w.,$£€-])(?:1\d|20)\d\d(?![\w%-]|[.,]\d)")
_INTEGER_PATTERN = re.compile(r"(?<![\w.,:/-])[1-9]\d{0,2}(?![\w:/-]|[.,]\d)")
_PERSON_PATTERN = re.compile(r"[A-Z][a-z]+(?: [A-Z]\.)? [A-Z][a-z]+")
_YEAR_QUESTION_PATTERN = re.compile(r"^when\b|\b(?:what|which) year\b", re.IGNORECASE)
_COUNT_QUESTION_PATTERN = re.compile(r"\bhow (?:many|much|old|long)\b|\bwhat percent", re.IGNORECASE)
_PERSON_QUESTION_PATTERN = re.compile(r"^who\b|\bwhom\b", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class VariantMixture:
    """The probabilities with which a prompt is edited, if its question permits that edit.

    Attributes:
        changed_fact_probability: The probability of `change_fact`, for a prompt whose evidence is not removed.
        no_evidence_probability: The probability of `remove_evidence`.
        seed: With a position, the seed of every choice.
    """

    changed_fact_probability: float
    no_evidence_probability: float
    seed: int

    def select_variant(self, rollout: Rollout, position: int) -> Rollout:
        """Returns `rollout` or an edit of it. The result depends only on the arguments and the attributes."""
        rng = random.Random(f"variant {self.seed} {position}")
        if rng.random() < self.no_evidence_probability and (variant := remove_evidence(rollout)):
            return variant
        if rng.random() < self.changed_fact_probability and (variant := change_fact(rollout, rng)):
            return variant
        return rollout


def remove_evidence(rollout: Rollout) -> Rollout | None:
    """Removes the sentences that match the question, or returns None if they cannot be identified."""
    evidence_sentences = _find_evidence_sentences(rollout)
    if not evidence_sentences:
        return None
    sentence_pattern = re.compile("|".join(f"{re.escape(sentence)} *" for sentence in evidence_sentences))
    variant = _edit_documents(rollout, lambda document: sentence_pattern.sub("", document).rstrip(" "))
    remaining_word_count = len(overlap.tokenize_words(variant.prompt.context))
    if remaining_word_count < _MIN_REMAINING_WORD_COUNT or _is_visible(variant, sentence_pattern):
        return None
    return dataclasses.replace(variant, variant="no_evidence")


def change_fact(rollout: Rollout, rng: random.Random) -> Rollout | None:
    """Replaces the year, count or person that the question asks for, or returns None if that is ambiguous."""
    evidence_sentences = _find_evidence_sentences(rollout)
    if len(evidence_sentences) != 1:
        return None
    question = QueryMatch("", rollout.query).question
    candidates = {
        candidate for candidate in _find_candidates(question, evidence_sentences[0]) if candidate not in question
    }
    if len(candidates) != 1:
        return None
    [answer] = candidates
    if answer.isdigit():
        if len(answer) < 4 and len(re.findall(rf"\b{answer}\b", rollout.context)) > 1:
            return None  # a small number recurs with other meanings
        sign = -1 if int(answer) > 50 else 1  # keeps a percentage valid
        new_answer = str(int(answer) + sign * rng.randint(3, 25))
        replacements = {answer: new_answer}
    else:
        [new_answer] = random_values.sample_full_names(rng, 1)
        replacements = {answer: new_answer, answer.split()[-1]: new_answer.split()[-1]}
    if overlap.contains_answer(f"{rollout.context} {rollout.query}", [new_answer]):
        return None
    answer_pattern = re.compile(rf"(?<![\w.,])(?:{'|'.join(map(re.escape, replacements))})(?!\w|[.,]\d)")
    variant = _edit_documents(
        rollout, lambda document: answer_pattern.sub(lambda match: replacements[match[0]], document)
    )
    if _is_visible(variant, answer_pattern):
        return None
    return dataclasses.replace(variant, variant="changed_fact", expected_answer=new_answer, replaced_answer=answer)


def _find_evidence_sentences(rollout: Rollout) -> list[str]:
    """Returns the few sentences that match the question much better than the others, or an empty list."""
    query_match = QueryMatch(rollout.prompt.context, rollout.query)
    # The patterns of this module and the demonstration of a refusal are English.
    if not (query_match.question and query_match.has_evidence and detect_language(rollout.context) == "English"):
        return []
    sentences = [
        sentence.text
        for sentence, coverage in zip(query_match.sentences, query_match.coverages, strict=True)
        if coverage >= _RELATED_COVERAGE_RATIO * query_match.best_coverage
    ]
    # In a transcript, the best match can be a question, which the next turn answers.
    is_identified = len(sentences) <= _MAX_RELATED_SENTENCE_COUNT and not any("?" in text for text in sentences)
    return sentences if is_identified else []


def _find_candidates(question: str, sentence: str) -> list[str]:
    if _YEAR_QUESTION_PATTERN.search(question):
        return _YEAR_PATTERN.findall(sentence)
    if _COUNT_QUESTION_PATTERN.search(question):
        number_count = sum(entity.label == "NUMBER" for entity in builtin.extract_entities(sentence))
        return _INTEGER_PATTERN.findall(sentence) if number_count == 1 + len(re.findall(r"\d+", question)) else []
    if _PERSON_QUESTION_PATTERN.search(question):
        names = [entity.text for entity in builtin.extract_entities(sentence) if entity.label == "NAME"]
        new_names = [name for name in names if name not in question]
        return new_names if all(map(_is_person_name, new_names)) else []
    return []


def _is_person_name(name: str) -> bool:
    return bool(_PERSON_PATTERN.fullmatch(name)) and has_known_name(name)


def _edit_documents(rollout: Rollout, edit_document: Callable[[str], str]) -> Rollout:
    prompt = rollout.prompt
    prompt = prompt.replace_evidence([edit_document(prompt.get_span_text(span)) for span in prompt.evidence])
    return dataclasses.replace(rollout, prompt=prompt, context=evidence.split_context_and_query(prompt)[0])


def _is_visible(rollout: Rollout, pattern: re.Pattern[str]) -> bool:
    """Returns whether `pattern` still occurs in the prompt, as it can in an earlier turn."""
    return any(pattern.search(message.content) for message in rollout.prompt.messages)
