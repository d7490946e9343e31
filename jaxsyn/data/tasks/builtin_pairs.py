"""Preference pairs about fictional news articles: the default dataset of `jaxsyn dpo`.

The chosen summary is supported by the article, and the rejected summary adds an unsupported entity description. In
half of the pairs, the article and both summaries describe the entity. Independently, in half of the pairs, the chosen
summary also paraphrases a remark of the article. Therefore neither length nor model likelihood identifies the chosen
summary.
"""

import dataclasses
import random

from jaxsyn.data import prompts
from jaxsyn.data.types import PreferencePair


@dataclasses.dataclass(frozen=True)
class _EntityType:
    """The vocabulary for one type of entity.

    Attributes:
        name_prefixes: Space-separated first parts of a name.
        name_suffixes: Space-separated second parts of a name.
        name_separator: The text between a name prefix and a name suffix.
        descriptions: Appositive phrases.
        events: Pairs of an article template and its summary template.
    """

    name_prefixes: str
    name_suffixes: str
    name_separator: str
    descriptions: tuple[str, ...]
    events: tuple[tuple[str, str], ...]


_PERSON = _EntityType(
    "Mara Tobin Ilse Dario Nadia Owen Priya Lucan Edith Kofi Sana Viktor Rosa Emil Hana Jonas",
    "Velde Okafor Brandt Sorrel Marek Quill Ashby Lindo Farrow Tamura Reyes Holt Dacosta Wren",
    " ",
    (
        *("a retired teacher", "a former boxer", "a local farmer", "a young lawyer", "a bus driver", "a jazz singer"),
        *("a former pilot", "a night nurse", "a wealthy banker", "a chess champion", "an army veteran", "a chef"),
    ),
    (
        ("was elected mayor of {town} by {number} votes", "is the new mayor of {town}"),
        ("opened a library with {number} books in {town}", "has opened a library in {town}"),
        ("found {number} old coins in a field near {town}", "found old coins near {town}"),
        ("beat {number} rivals to win the {town} poetry prize", "won a poetry prize in {town}"),
        ("finished a {number}-mile charity walk to {town}", "walked to {town} for charity"),
        ("led {number} people out of a burning hall in {town}", "saved people from a fire in {town}"),
    ),
)
_COMPANY = _EntityType(
    "Norvane Telka Brightmoor Ostrel Calder Veyra Halden Pemberly Arkwell Sunmere Dravo Kestrin",
    "Group Holdings Limited Partners Industries Company",
    " ",
    (
        *("a family business", "a Swiss firm", "a toy maker", "a software firm", "a tea importer", "a steel producer"),
        *("a Canadian firm", "a struggling retailer", "a shoe maker", "an insurance giant", "a state-owned firm"),
    ),
    (
        ("said it would hire {number} workers in {town}", "will hire workers in {town}"),
        ("closed its {town} office, where {number} people worked", "has shut its office in {town}"),
        ("bought {number} acres of land outside {town}", "has bought land near {town}"),
        ("was fined after {number} complaints about noise in {town}", "was fined over noise in {town}"),
        ("gave {number} computers to schools in {town}", "donated computers to {town} schools"),
    ),
)
_LOCATION = _EntityType(
    "Ash Brin Cold Dun Elder Fen Glen Har Kirk Lang Mor Oster Pen Stan Thorn Wex",
    "wick mere ford holm stead combe haven field",
    "",
    (
        *("a fishing village", "a mining town", "a ski resort", "a busy port", "a university town", "a border town"),
        *("a wealthy suburb", "a spa town", "an island village", "a medieval city", "a remote hamlet"),
    ),
    (
        ("was hit by a flood that damaged {number} homes", "has been hit by a flood"),
        ("lost power for {number} minutes during a storm", "lost power in a storm"),
        ("welcomed {number} musicians to its first festival", "held its first music festival"),
        ("approved a plan for {number} new houses", "will get new houses"),
        ("began planting {number} trees along the road to {town}", "is planting roadside trees"),
    ),
)
_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_OPENING_TEMPLATES = (
    "{subject} {event} on {day}.",
    "On {day}, {subject} {event}.",
    "{subject} {event}, it emerged on {day}.",
)
_INTRODUCTION_TEMPLATES = (
    "{name} is {description}.",
    "{name} is known as {description}.",
    "Reports call {name} {description}.",
)
_PARAPHRASE_BY_REMARK = {
    "The news spread quickly among residents.": "Word got round fast.",
    "Officials said that more details would follow.": "More is to be announced.",
    "A full report is expected next month.": "A report is due.",
    "Few people had seen it coming.": "It was a surprise.",
    "The story led the local evening news.": "It made the headlines.",
    "A public meeting will be held next week.": "A meeting is planned.",
    "Neighbours talked of little else all day.": "It was much discussed.",
    "The regional council declined to comment.": "The council said nothing.",
    "Reporters arrived within a few hours.": "The press soon came.",
    "Nothing like it has happened for years.": "Such things are rare.",
}


def generate_builtin_pairs(pair_count: int, seed: int) -> list[PreferencePair]:
    """Returns `pair_count` pairs. Each pair depends only on `seed` and its index, not on `pair_count`."""
    return [_generate_pair(pair_index, random.Random(f"pairs {seed} {pair_index}")) for pair_index in range(pair_count)]


def _generate_pair(pair_index: int, rng: random.Random) -> PreferencePair:
    entity_type = rng.choice((_PERSON, _COMPANY, _LOCATION))
    entity_name = _sample_name(entity_type, rng)
    town = _sample_name(_LOCATION, rng)
    while town == entity_name:
        town = _sample_name(_LOCATION, rng)
    event_quantity = rng.randrange(12, 400)
    event, event_summary = (
        template.format(town=town, number=event_quantity) for template in rng.choice(entity_type.events)
    )
    true_description, false_description = rng.sample(entity_type.descriptions, 2)
    has_description = rng.random() < 0.5

    remarks = rng.sample(list(_PARAPHRASE_BY_REMARK), 3)
    mention = entity_name
    if has_description and rng.random() < 0.5:
        mention = f"{entity_name}, {true_description},"
    elif has_description:
        introduction = rng.choice(_INTRODUCTION_TEMPLATES).format(name=entity_name, description=true_description)
        remarks[rng.randrange(len(remarks))] = introduction
    first_sentence = rng.choice(_OPENING_TEMPLATES).format(subject=mention, event=event, day=rng.choice(_DAYS))
    prompt = prompts.build_summary_prompt(" ".join([first_sentence, *remarks]))

    chosen_summary = (
        f"{entity_name}, {true_description}, {event_summary}." if has_description else f"{entity_name} {event_summary}."
    )
    if rng.random() < 0.5:
        first_remark = next(remark for remark in remarks if remark in _PARAPHRASE_BY_REMARK)
        chosen_summary += f" {_PARAPHRASE_BY_REMARK[first_remark]}"
    rejected_summary = f"{entity_name}, {false_description}, {event_summary}."
    return PreferencePair(prompt, chosen_summary, rejected_summary, f"built-in pair {pair_index}")


def _sample_name(entity_type: _EntityType, rng: random.Random) -> str:
    name_prefix = rng.choice(entity_type.name_prefixes.split())
    name_suffix = rng.choice(entity_type.name_suffixes.split())
    return f"{name_prefix}{entity_type.name_separator}{name_suffix}"
