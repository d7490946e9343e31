import random

import pytest

from jaxsyn.grounding.judges.detector.evidence_index import MAX_PREMISE_CHARACTERS, EvidenceIndex

FILLER_SENTENCES = [f"The committee reviewed agenda item {item_number} at length." for item_number in range(1000, 3000)]


@pytest.mark.parametrize("seed", range(3))
def test_premise_joins_distant_facts_in_document_order(seed):
    facts = ["Mara designed the bridge.", "The bridge cost 4,000,000 euros."]
    sentences = list(FILLER_SENTENCES)
    fact_indices = sorted(random.Random(seed).sample(range(len(sentences)), 2))
    for sentence_index, fact in zip(fact_indices, facts, strict=True):
        sentences[sentence_index] = fact
    evidence = EvidenceIndex(" ".join(sentences)).select_evidence("Mara's bridge cost four million euros.")
    assert evidence.premise.index(facts[0]) < evidence.premise.index(facts[1])
    assert evidence.closest_segment == facts[1]
    assert len(evidence.premise) <= MAX_PREMISE_CHARACTERS


def test_premise_includes_the_answer_that_follows_a_matching_question():
    turns = [*FILLER_SENTENCES[:50], "Doctor: Any fever?", "Patient: No.", *FILLER_SENTENCES[50:100]]
    assert "Any fever? Patient: No." in EvidenceIndex("\n".join(turns)).select_evidence("She has a fever.").premise


def test_evidence_counts_terms_that_the_document_lacks():
    evidence = EvidenceIndex("Mara designed the bridge.").select_evidence("Mara painted the tunnel.")
    assert (evidence.novel_term_count, evidence.term_count) == (2, 3)
    assert evidence.premise_coverage == pytest.approx(1 / 3)


@pytest.mark.parametrize("document", ["", "***", "x" * 5000, "word " * 5000])
def test_premise_is_bounded_for_a_document_without_sentences(document):
    assert len(EvidenceIndex(document).select_evidence("A word.").premise) <= MAX_PREMISE_CHARACTERS


def test_has_sentence_rejects_a_part_of_a_sentence():
    evidence_index = EvidenceIndex("It is false that the shop is open. The  road is closed.")
    assert evidence_index.has_sentence("The road is closed")
    assert not evidence_index.has_sentence("The shop is open.")
