"""Model-written English templates of fabricated phrases about people, locations and organizations."""

import functools
import re
from typing import NamedTuple

from jaxsyn.datagen.phrase_templates import ENTITY_TYPE_BY_LABEL, EntityType, PhraseTemplates
from jaxsyn.grounding.verdicts import Entity
from jaxsyn.text.normalization import is_function_word, make_word_set

_PERSON_PREFIX_TEMPLATES = "{age}-year-old @ | {city}-born @ | {university}-educated @ | former {job} @ | {trait} @"
_PERSON_SUFFIX_TEMPLATES = """
    @, a former {job}, | @, a trained {job}, | @, a keen {hobby}, | @, an amateur {hobby}, | @, {age}, |
    @, aged {age}, | @, born in {city}, | @, originally from {city}, | @, a {university} graduate, |
    @, who studied {subject}, | @, who lives in {city}, | @, a parent of {count}, | @, who speaks {count} languages, |
    @ (born {recent_year}) | @ (once a {job})"""
_SHARED_LOCATION_TEMPLATES = """
    @, known for its {attraction}, | @, famous for {product}, | @, where {trend} are {direction}, |
    @, popular with {visitors}, | @, {impact_verb} by {disruption} recently, | @ (noted for its {attraction})"""
_TEMPLATES_BY_TYPE = {
    EntityType.PERSON: f"{_PERSON_SUFFIX_TEMPLATES} | {_PERSON_PREFIX_TEMPLATES}",
    EntityType.PERSON_AFTER_MODIFIER: _PERSON_SUFFIX_TEMPLATES,
    EntityType.POSSESSIVE_PERSON: _PERSON_PREFIX_TEMPLATES,
    EntityType.COUNTRY: f"""{_SHARED_LOCATION_TEMPLATES} |
        @, a {{scale}} {{product}} exporter, | @, a {{scale}} {{product}} importer, |
        @, a growing {{industry}} power, | @, reliant on {{product}} exports,""",
    EntityType.LOCATION: f"""{_SHARED_LOCATION_TEMPLATES} |
        @, a former {{industry}} centre, | @, a {{scale}} {{industry}} hub, |
        @, home to {{thousands}},000 people, | @, {{distance}} miles inland, | @, twinned with {{city}}, |
        @ (population {{thousands}},000)""",
    EntityType.ORGANIZATION: """
        @, founded in {year}, | @, established in {year}, | @, based in {city}, |
        @, which employs {thousands}0 people, | @, with {office_count} offices, | @, recently {change}, |
        @, {change} in {recent_year}, | @, which faces {problem}, |
        @, hit by {problem}, | @ (set up in {year})""",
    EntityType.TEAM: """
        @, {team_title} in {recent_year}, | @, {count}-time {team_title}, | @, hampered by {problem}, |
        @, unbeaten in {count} games, | @, under new {leader}, | @ ({team_title} in {recent_year})""",
    EntityType.OTHER: """
        @, {frequency} in the {news}, | @, little known before {recent_year}, | @, subject of a {publicity}, |
        @, {press_verb} in the press, | @, often {press_verb} abroad, | @, recently {press_verb} online, |
        @, popular with {visitors}, | @ (named in a {publicity})""",
}
_VALUES_BY_SLOT: dict[str, str | range] = {
    "age": range(24, 70),
    "year": range(1860, 1995),
    "recent_year": range(1958, 1999),
    "distance": range(12, 70),
    "office_count": range(12, 240),
    "frequency": "rarely|seldom|frequently|constantly",
    "news": "news|headlines|spotlight|papers",
    "publicity": "documentary|novel|podcast|lawsuit|petition",
    "press_verb": "criticised|praised|mocked|ignored|profiled",
    "thousands": range(12, 480),
    "count": "three|four|five|six",
    "city": """Leeds|Bristol|Glasgow|Dublin|Toronto|Boston|Chicago|Sydney|Geneva|Lyon|Hamburg|Vienna|Lisbon|Oslo|Madrid|
        Milan|Denver|Cardiff|Belfast|Antwerp""",
    "university": "Oxford|Cambridge|Harvard|Yale|Stanford|Durham|Princeton|Sorbonne",
    "job": """boxer|teacher|lawyer|banker|soldier|nurse|journalist|engineer|accountant|diplomat|pilot|chef|architect|
        actor|pharmacist|firefighter|economist|carpenter|translator|paramedic""",
    "hobby": "golfer|cyclist|pianist|painter|sailor|climber|gardener|photographer|angler|historian|beekeeper",
    "subject": "law|medicine|economics|physics|philosophy|history|chemistry|music|theology",
    "trait": "millionaire|outspoken|award-winning|newly married|soft-spoken|media-shy|self-taught",
    "attraction": "beaches|castles|festivals|vineyards|markets|museums|lakes|cathedrals|gardens|nightlife|cuisine",
    "product": "wine|cheese|steel|wheat|timber|wool|copper|coffee|pottery|seafood|glass",
    "trend": "rents|wages|taxes|prices|exports",
    "direction": "rising|falling|soaring",
    "visitors": "tourists|retirees|students|hikers|investors|film-makers",
    "impact_verb": "hit|shaken|troubled",
    "disruption": "floods|strikes|drought|storms|protests|blackouts",
    "scale": "major|leading|thriving|minor",
    "industry": "mining|textile|shipping|banking|farming|technology|tourism|manufacturing",
    "change": "restructured|renamed|reorganised|expanded|relocated",
    "problem": "mounting debts|staff shortages|budget cuts|legal troubles|internal disputes|falling income",
    "team_title": "champions|cup winners|finalists|runners-up",
    "leader": "owners|management|coaches",
}

_TEAM_WORDS = make_word_set(
    "FC Rovers Wanderers Albion Athletic Hotspur Wednesday Warriors Tigers Saints Giants Sox Thistle"
)
_ORGANIZATION_WORDS = make_word_set("""
    Agency Airlines Airways Association Authority Bank Board Church Club College Commission Committee Company
    Corporation Council Department Federation Foundation Group Hospital Inc Institute Ltd Ministry Museum Office
    Organisation Organization Party Police School Service Society Trust Union University
    BBC UN NHS FBI CIA IMF Nato NATO Nasa NASA Fifa FIFA Uefa UEFA Google Apple Microsoft Facebook Amazon Samsung
""")
_NON_PERSON_WORDS = make_word_set("""
    Act Airport Avenue Award Awards Bay Beach Bridge Castle Centre Championship City County Court Cross Cup Day Festival
    Games Hall Hill House Island Lake Lane League Open Palace Park Prize River Road Square St Stadium Station Street
    Town United Valley War
""")
_ROLE_NOUNS = make_word_set("""
    actor actress batsman boss bowler captain chairman coach defender director forward goalkeeper leader manager
    midfielder minister singer star striker winger
""")
_COMMON_VERBS = make_word_set("""
    says said told won lost beat made took gave met led left kept came went got fell put set saw held broke began
    believes thinks wants hopes needs faces insists admits expects remains plans face need want say
""")
_SPORTS_TERM_PATTERN = re.compile(
    r"\b(?:league|cup|match|striker|midfielder|coach|season|scored|innings|half-time)\b", re.IGNORECASE
)
_NEXT_WORD_PATTERN = re.compile(r"[ \u00a0]+([\w'’-]+)")
# Matches text that continues or already describes a name, such as a parenthesis, an apposition or a conjunct.
_NAME_CONTINUATION_PATTERN = re.compile(r"\s*[(\-/&]|\.?\w|, [A-Z\d]|, (?:wh|an? )| and [A-Z]")
_A_BEFORE_VOWEL_PATTERN = re.compile(r"\ba (?=[aeioAEIO])")
_MIN_SPORTS_TERM_COUNT = 3


class _KnownNames(NamedTuple):
    """Name lists from the Faker package. `locations` holds counties, states and capitals."""

    first_names: set[str]
    countries: set[str]
    locations: set[str]


def _classify_entity(entity: Entity, summary: str, article: str) -> EntityType | None:
    """Returns the type of `entity`, or None if no phrase can be inserted at its position in `summary`."""
    preceding_text, following_text = summary[: entity.start], summary[entity.end :]
    previous_word = preceding_text.split()[-1] if preceding_text.strip() else ""
    entity_type = _classify_name(entity, previous_word.lower(), article)
    if entity_type is None:
        return None
    if preceding_text.endswith(("-", "/", "(")) or _NAME_CONTINUATION_PATTERN.match(following_text):
        return None
    is_possessive = following_text.startswith(("'", "’")) or entity.text.endswith(("'s", "’s"))
    # "Millionaire" can precede an unmodified name, but cannot go between "Bristol boss" and the name.
    if entity_type is EntityType.PERSON and not _is_modifier(previous_word):
        return EntityType.POSSESSIVE_PERSON if is_possessive else EntityType.PERSON
    if is_possessive:
        return None
    if entity_type in (EntityType.PERSON, EntityType.PERSON_AFTER_MODIFIER):
        return EntityType.PERSON_AFTER_MODIFIER
    return entity_type if _is_complete_noun_phrase(previous_word, following_text) else None


def _is_modifier(previous_word: str) -> bool:
    """Returns whether `previous_word` can modify a name, as opposed to a verb, a preposition or a clause boundary."""
    if not previous_word or previous_word.endswith((".", ",", ":")) or previous_word in _COMMON_VERBS:
        return False
    return not is_function_word(previous_word) or previous_word.lower() in ("a", "an", "the")


def _is_complete_noun_phrase(previous_word: str, following_text: str) -> bool:
    """Returns False for a name that is part of a longer noun phrase, such as "US" in "a US border official"."""
    is_after_proper_noun = previous_word.istitle() and previous_word.isalpha() and not is_function_word(previous_word)
    if previous_word in ("a", "an") or is_after_proper_noun:
        return False
    next_word_match = _NEXT_WORD_PATTERN.match(following_text)
    if not next_word_match:
        return True
    next_word = next_word_match[1]
    return next_word != "of" and (next_word in _COMMON_VERBS or next_word.endswith("ed") or is_function_word(next_word))


def _classify_name(entity: Entity, previous_word: str, article: str) -> EntityType | None:
    """Returns the type of `entity` from its label, its words, the lowercase `previous_word` and `article`."""
    if entity.label != "NAME" and entity.label not in ENTITY_TYPE_BY_LABEL:
        return None
    entity_name = entity.text
    name_words = entity_name.split()
    label_type = ENTITY_TYPE_BY_LABEL.get(entity.label)
    known_names = _load_known_names()
    is_sports_article = len(_SPORTS_TERM_PATTERN.findall(article)) >= _MIN_SPORTS_TERM_COUNT
    has_locative_preposition = previous_word in ("in", "near", "across")
    has_club_suffix = len(name_words) > 1 and name_words[-1] in ("United", "City", "Town", "County")
    if name_words[-1] in _TEAM_WORDS or (is_sports_article and has_club_suffix):
        return EntityType.TEAM
    if name_words[-1] in _ORGANIZATION_WORDS or (name_words[0] in _ORGANIZATION_WORDS and "of" in name_words):
        return EntityType.ORGANIZATION
    if (
        entity_name in known_names.countries
        or entity_name in known_names.locations
        or label_type is EntityType.LOCATION
    ):
        if is_sports_article and not has_locative_preposition:
            return EntityType.TEAM
        return EntityType.COUNTRY if entity_name in known_names.countries else EntityType.LOCATION
    if label_type:
        return EntityType.TEAM if is_sports_article and label_type is EntityType.ORGANIZATION else label_type
    if len(name_words) == 1 and entity_name.endswith(("ish", "ese", "an", "ans")):  # a nationality or a language
        return None
    if has_locative_preposition:
        return EntityType.LOCATION if len(name_words) <= 2 and not entity_name.isupper() else EntityType.OTHER
    return _classify_person(name_words, previous_word, article) or EntityType.OTHER


def _classify_person(name_words: list[str], previous_word: str, article: str) -> EntityType | None:
    """Returns a person type if `name_words` has a role noun, a known first name or a person cue in `article`."""
    if (
        len(name_words) not in (2, 3)
        or previous_word == "the"
        or set(name_words) & (_NON_PERSON_WORDS | _ORGANIZATION_WORDS)
    ):
        return None
    if name_words[0].lower() in _ROLE_NOUNS:
        return EntityType.PERSON_AFTER_MODIFIER
    surname = re.escape(name_words[-1])
    cue_pattern = rf"\b(?:Mr|Ms|Mrs|Dr)\.? {surname}\b|{surname}, \d\d,|[,\"] (?:said {surname}|{surname} said)\b"
    if (
        name_words[0] in _load_known_names().first_names
        or previous_word in _ROLE_NOUNS
        or re.search(cue_pattern, article)
    ):
        return EntityType.PERSON
    return None


@functools.cache
def _load_known_names() -> _KnownNames:
    from faker.providers import date_time
    from faker.providers.address import en_GB as gb_addresses
    from faker.providers.address import en_US as us_addresses
    from faker.providers.person import en_GB, en_IE, en_US, es_ES, fr_FR

    first_names = {
        first_name for locale in (en_GB, en_IE, en_US, es_ES, fr_FR) for first_name in locale.Provider.first_names
    }
    countries = {country.name for country in date_time.Provider.countries}
    countries |= {"UK", "US", "USA", "Britain", "England", "Scotland", "Wales", "Northern Ireland"}
    capitals = {country.capital for country in date_time.Provider.countries}
    locations = {*gb_addresses.Provider.counties, *us_addresses.Provider.states, *capitals}
    return _KnownNames(first_names, countries, locations)


def _correct_indefinite_articles(phrase: str) -> str:
    return _A_BEFORE_VOWEL_PATTERN.sub("an ", phrase)


ENGLISH_TEMPLATES = PhraseTemplates(_classify_entity, _TEMPLATES_BY_TYPE, _VALUES_BY_SLOT, _correct_indefinite_articles)
