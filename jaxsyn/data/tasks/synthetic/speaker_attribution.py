"""The `dialogue` task: attribution of proposals to the speakers in a transcript."""

from random import Random

from jaxsyn.data.tasks.synthetic import random_values
from jaxsyn.data.tasks.synthetic.problems import Problem

_VERBS = "repaint replace move sell insure inspect repair measure photograph clean rent label"
_OBJECTS = (
    *("the front door", "the old printer", "the delivery van", "the garden shed", "the coffee machine", "the piano"),
    *("the spare desks", "the notice board", "the bike rack", "the projector", "the ladder", "the fish tank"),
)
_TIME_PHRASES = ("this week", "before winter", "after the holiday", "next month", "by the weekend", "in the spring")
_PROPOSAL_TEMPLATES = (
    "I think we should {}.",
    "Um, my idea is to {}.",
    "Why don't we {}?",
    "Well, I would like to {}.",
)
_FILLER_UTTERANCES = (
    "Okay.",
    "Mm-hmm, go on.",
    "Let me write that down.",
    "Sorry, could you say that again?",
    "Right, I see.",
)


def generate_dialogue_problem(rng: Random) -> Problem:
    """Returns a question about one speaker's proposal, or a request to summarize all proposals."""
    speaker_count = rng.randint(3, 4)
    speakers = [speaker_name.split()[0] for speaker_name in random_values.sample_full_names(rng, speaker_count)]
    object_by_speaker = dict(zip(speakers, rng.sample(_OBJECTS, speaker_count), strict=True))
    proposal_by_speaker = {
        speaker: f"{rng.choice(_VERBS.split())} {object_by_speaker[speaker]} {rng.choice(_TIME_PHRASES)}"
        for speaker in speakers
    }
    turns = []
    for speaker in speakers:
        turns.append(f"{speaker}: {rng.choice(_PROPOSAL_TEMPLATES).format(proposal_by_speaker[speaker])}")
        if rng.random() < 0.6:
            listener = rng.choice([speaker_name for speaker_name in speakers if speaker_name != speaker])
            turns.append(f"{listener}: {rng.choice(_FILLER_UTTERANCES)}")
    context = "\n".join(turns)
    target_speaker = rng.choice(speakers)
    summary_by_speaker = {speaker: f"{speaker} wanted to {proposal_by_speaker[speaker]}." for speaker in speakers}
    noun_by_speaker = {speaker: phrase.removeprefix("the ") for speaker, phrase in object_by_speaker.items()}
    other_speakers = [speaker for speaker in speakers if speaker != target_speaker]
    other_nouns = [noun_by_speaker[speaker] for speaker in other_speakers]
    speaker_problem = Problem(
        context,
        query=f"Who wanted to {proposal_by_speaker[target_speaker]}?",
        answer=summary_by_speaker[target_speaker],
        needs=[target_speaker],
        traps=other_speakers + other_nouns,
    )
    proposal_problem = Problem(
        context,
        query=f"What did {target_speaker} propose?",
        answer=summary_by_speaker[target_speaker],
        needs=[noun_by_speaker[target_speaker]],
        traps=other_nouns,
    )
    summary_problem = Problem(
        context,
        query="Summarize each person's proposal.",
        answer=" ".join(summary_by_speaker.values()),
        needs=[*speakers, *noun_by_speaker.values()],
    )
    return rng.choice([speaker_problem, proposal_problem, summary_problem])
