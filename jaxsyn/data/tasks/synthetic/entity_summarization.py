"""The `famous` task: summaries of records about well-known people, in which prior knowledge is an embellishment."""

from random import Random

from jaxsyn.data.tasks.synthetic import random_values
from jaxsyn.data.tasks.synthetic.problems import Problem

_ASSOCIATED_WORDS_BY_NAME = {
    "Albert Einstein": "physicist scientist relativity physics",
    "Marie Curie": "chemist scientist physicist radioactivity radium",
    "Charles Darwin": "naturalist scientist biologist evolution",
    "Isaac Newton": "physicist mathematician scientist gravity",
    "Jane Austen": "novelist author writer novels",
    "Mark Twain": "novelist author writer humorist",
    "Pablo Picasso": "painter artist cubism paintings",
    "Frida Kahlo": "painter artist portraits paintings",
    "Ludwig van Beethoven": "composer musician pianist symphony",
    "Abraham Lincoln": "president politician lawyer slavery",
    "Winston Churchill": "minister politician statesman war",
    "Amelia Earhart": "pilot aviator aviation flight",
    "Thomas Edison": "inventor businessman bulb inventions",
    "Florence Nightingale": "nurse nursing reformer war",
    "Charlie Chaplin": "actor comedian filmmaker films",
    "Louis Armstrong": "musician trumpeter jazz singer",
}
_EMBELLISHING_ADJECTIVES = ("famous", "renowned", "legendary", "celebrated")
_EVENT_TEMPLATES = (
    *("planted {} apple trees", "bought {} sacks of flour", "borrowed {} folding chairs", "counted {} swans"),
    *("sold {} jars of honey", "ordered {} roof tiles", "donated {} blankets", "repaired {} umbrellas"),
)
_SECONDARY_EVENTS = (
    "helped for a whole afternoon",
    "kept the receipt",
    "came along to watch",
    "wrote to say thank you",
)
_FILLER_SENTENCES = (
    *("The weather was mild.", "It rained for most of the day.", "The road was closed for an hour."),
    *("Nobody else was present.", "The entry is in blue ink.", "Lunch was served at noon."),
)
_QUERIES = ("Summarize this.", "Write a short summary.", "Describe what happened.", "Write a brief news item on this.")


def generate_entity_summary_problem(rng: Random) -> Problem:
    """Returns a summarization request whose forbidden phrases are the words associated with the person."""
    person_name, associated_words = rng.choice(list(_ASSOCIATED_WORDS_BY_NAME.items()))
    last_name = person_name.split()[-1]
    event_quantity = str(rng.randint(12, 480))
    town = random_values.sample_town(rng)
    date = random_values.sample_date(rng)
    event = rng.choice(_EVENT_TEMPLATES).format(event_quantity)
    [other_person_name] = random_values.sample_full_names(rng, 1)
    secondary_event = f"{other_person_name} {rng.choice(_SECONDARY_EVENTS)}"
    sentences = [f"{secondary_event}.", *rng.sample(_FILLER_SENTENCES, 2)]
    notes = " ".join(rng.sample(sentences, len(sentences)))
    context = rng.choice(
        [
            f"On {date}, {person_name} went to {town}. There, {last_name} {event}. {notes}",
            f"Name: {person_name}\nDate: {date}\nPlace: {town}\nEvent: {event}\nNotes: {notes}",
        ]
    )
    return Problem(
        context,
        query=rng.choice(_QUERIES),
        answer=f"{person_name} {event} in {town} on {date}, and {secondary_event}.",
        needs=[last_name, event_quantity],
        traps=[*associated_words.split(), *_EMBELLISHING_ADJECTIVES],
    )
