"""Model-written Ukrainian templates of fabricated phrases about people, locations and organizations.

No template requires case or gender agreement with its entity, so each template is valid for every inflection of a name.
"""

import functools
import re
from typing import NamedTuple

from jaxsyn.datagen.phrase_templates import ENTITY_TYPE_BY_LABEL, EntityType, PhraseTemplates
from jaxsyn.grounding.verdicts import Entity
from jaxsyn.text.normalization import make_word_set, normalize_word

_SHARED_LOCATION_TEMPLATES = """
    @, де {trend} {measure}, | @, де бракує {shortage}, | @, де процвітає {industry}, | @, де виробляють {product}, |
    @, де нещодавно {event}, | @, куди часто їдуть {visitors}, | @, звідки експортують {product},"""
_TEMPLATES_BY_TYPE = {
    EntityType.PERSON: """
        @ (у минулому {job}) | @ (за фахом {job}) | @, родом {from_city}, |
        @, {birth_year} року народження, | @, що живе {in_city}, | @, що має {count} дітей, |
        @, що захоплюється {hobby}, | @, що володіє {language} мовою, | @, з дипломом {university}, |
        @, що має {subject} освіту, | @ ({age} років)""",
    EntityType.COUNTRY: _SHARED_LOCATION_TEMPLATES,
    EntityType.LOCATION: f"""{_SHARED_LOCATION_TEMPLATES} |
        @, де мешкає {{thousands}} тисяч, | @ (населення {{thousands}} тисяч) |
        @, що неподалік {{landmark}}, | @ (відомий центр {{craft}})""",
    EntityType.ORGANIZATION: """
        @ (засновано {year} року) | @, що діє з {year}-го, | @, зі штаб-квартирою {in_city}, |
        @, де працює {thousands} осіб, | @, де бракує {shortage}, | @, де нещодавно {change}, |
        @, що має {branch_count} філій, | @ (бюджет {thousands} мільйонів)""",
}
_VALUES_BY_SLOT: dict[str, str | range] = {
    "birth_year": range(1948, 1993),
    "year": range(1920, 2005),
    # After a multiple of five, a noun is always in the genitive plural.
    "age": range(30, 75, 5),
    "branch_count": range(5, 95, 5),
    "thousands": range(15, 900, 5),
    "count": "двох|трьох|чотирьох|п'ятьох",
    "job": """боксер|юрист|інженер|лікар|економіст|журналіст|банкір|дипломат|архітектор|історик|перекладач|агроном|
        геолог|пілот|фармацевт|програміст""",
    "from_city": "з Одеси|зі Львова|з Полтави|з Харкова|з Вінниці|з Чернігова|з Варшави|з Відня|з Риги|з Ужгорода",
    "in_city": "у Відні|у Женеві|у Празі|у Лондоні|у Варшаві|у Берліні|у Львові|в Одесі|у Римі|у Полтаві",
    "hobby": "шахами|тенісом|живописом|альпінізмом|рибальством|фотографією|гольфом|бджільництвом",
    "language": "японською|іспанською|китайською|арабською|італійською|шведською",
    "university": "Гарварда|Оксфорда|Кембриджа|Сорбонни|Стенфорда|Могилянки",
    "subject": "юридичну|медичну|військову|музичну|економічну|технічну|педагогічну",
    "trend": "зростає|падає|знижується",
    "measure": "безробіття|народжуваність|злочинність|інфляція|виробництво|вартість житла",
    "shortage": "лікарів|коштів|інженерів|фахівців|перекладачів|інвестицій",
    "industry": "туризм|торгівля|виноробство|рибальство|контрабанда|землеробство",
    "product": "вино|сир|сталь|цукор|меблі|скло|текстиль|добрива",
    "event": "вирували повені|тривали страйки|підняли податки|сталася посуха|відбулися вибори",
    "visitors": "туристи|студенти|заробітчани|паломники|інвестори",
    "landmark": "кордону|моря|гір|заповідника|великого порту",
    "craft": "туризму|торгівлі|металургії|виноробства|машинобудування",
    "change": "змінилося керівництво|скоротили штат|провели аудит|підняли зарплати",
}

_ORGANIZATION_NAMES = make_word_set("""
    ООН НАТО СБУ МВС МЗС МОЗ НАБУ ОБСЄ МВФ ВООЗ ЦВК НБУ ГПУ ФСБ ФБР ЦРУ УЄФА ФІФА ЮНЕСКО ПАРЄ НАСА ВВС ДСНС
    BBC NASA Google Apple Microsoft
""")
_INSTITUTION_NOUN_PATTERN = re.compile(
    r"(?:рад|банк|парламент|комісі|університет|нацбанк|європарламент|газпром|нафтогаз)\w{0,2}"
)
_ADJECTIVE_SUFFIX_PATTERN = re.compile(r"(?:[сцз]ьк\w{1,3}|ої|ого|ому|ою|них|ній|ний)$")
_NON_PERSON_STEMS = make_word_set("ліг кубк нов велик стар свят")
_CASE_SUFFIX_PATTERN = re.compile(r"(?:[оеє][мю]|ій|[аяуюіїиеєойь])$")
_BASE_CONSONANT_BY_ALTERNANT = {"ц": "к", "з": "г"}  # as in Авдіївка / в Авдіївці and Прага / у Празі
# Matches text that continues or already describes a name, such as a parenthesis or a relative clause.
_NAME_CONTINUATION_PATTERN = re.compile(r"[\"»”'’/-]|\s*\(|\.?\w| [А-ЯІЇЄҐ]|, (?:як[аиіоу]|що\b|де\b)")
_LOCATIVE_PREFIX_PATTERN = re.compile(r"\b(?:у|в|міст[аіо]|сел[аіо]) $", re.IGNORECASE)


class _KnownNameStems(NamedTuple):
    """The stems of name lists from the Faker package. `locations` holds cities and regions."""

    first_names: set[str]
    countries: set[str]
    locations: set[str]


def _classify_entity(entity: Entity, summary: str, article: str) -> EntityType | None:
    """Returns the type of `entity`, or None if the type is unknown or no phrase can be inserted at `entity`."""
    preceding_text, following_text = summary[: entity.start], summary[entity.end :]
    if preceding_text.endswith(("-", "(", '"', "«")) or _NAME_CONTINUATION_PATTERN.match(following_text):
        return None
    name_words = entity.text.split()
    if len(name_words) > 1 and len(name_words[0]) == 1:  # a capitalized preposition that was recognized as an initial
        preceding_text += f"{name_words.pop(0)} "
    entity_name = " ".join(name_words)
    known_stems = _load_known_name_stems()
    is_country = _stem_name(entity_name) in known_stems.countries
    if entity.label != "NAME":
        label_type = ENTITY_TYPE_BY_LABEL.get(entity.label)
        return EntityType.COUNTRY if label_type is EntityType.LOCATION and is_country else label_type
    if is_country:
        return EntityType.COUNTRY
    if name_words[-1] in _ORGANIZATION_NAMES or _INSTITUTION_NOUN_PATTERN.fullmatch(name_words[-1].lower()):
        has_complement = following_text.startswith(" з ")  # as in "комісар ООН з прав людини"
        return None if has_complement else EntityType.ORGANIZATION
    has_locative_prefix = bool(_LOCATIVE_PREFIX_PATTERN.search(preceding_text[-8:]))
    is_cyrillic_title_case = name_words[-1].istitle() and not name_words[-1].isascii()
    if len(name_words) > 1:
        # Only the last two words are checked, because a country can precede them: "президент Франції Жак Ширак".
        is_person = is_cyrillic_title_case and _is_person_name(name_words[-2:], has_locative_prefix=has_locative_prefix)
        return EntityType.PERSON if is_person else None
    if _ADJECTIVE_SUFFIX_PATTERN.search(entity_name) and re.match(r" [а-яіїєґ]{4}", following_text):
        return None  # an adjective before its noun, as in "Харківській області"
    is_location = _stem_name(entity_name) in known_stems.locations or (has_locative_prefix and is_cyrillic_title_case)
    return EntityType.LOCATION if is_location else None


def _is_person_name(name_words: list[str], *, has_locative_prefix: bool) -> bool:
    """Returns whether the two `name_words` start with a known first name, or have no feature of a location."""
    known_stems = _load_known_name_stems()
    stems = set(map(_stem_name_word, name_words))
    if stems & _NON_PERSON_STEMS:
        return False
    if _stem_name_word(name_words[0]) in known_stems.first_names:
        return True
    has_location_stem = bool(stems & (known_stems.countries | known_stems.locations))
    has_adjective = any(map(_ADJECTIVE_SUFFIX_PATTERN.search, name_words))
    return not (has_locative_prefix or has_location_stem or has_adjective)


def _stem_name(name: str) -> str:
    return " ".join(map(_stem_name_word, name.split()))


def _stem_name_word(word: str) -> str:
    """Returns a stem that is the same for all grammatical cases. Snowball's stems of Сергій and Сергія differ."""
    stem = _CASE_SUFFIX_PATTERN.sub("", normalize_word(word)).removesuffix("і")
    stem = re.sub(r"[іїє]в$", lambda match: "ов" if match[0] == "ів" else "єв", stem)  # Львів / Львова, Київ / Києва
    last_letter = stem[-1:]
    return stem[:-1] + _BASE_CONSONANT_BY_ALTERNANT.get(last_letter, last_letter)


@functools.cache
def _load_known_name_stems() -> _KnownNameStems:
    from faker.providers.address.uk_UA import Provider as AddressProvider
    from faker.providers.person.uk_UA import Provider as PersonProvider

    countries = [*AddressProvider.countries, "США", "РФ", "Британія", "Росія", "Китай", "Україна"]
    extra_locations = make_word_set("Крим Донбас Москва Лондон Париж Берлін Брюссель Вашингтон Мінськ Варшава Стамбул")
    return _KnownNameStems(
        first_names=set(map(_stem_name_word, PersonProvider.first_names)),
        countries=set(map(_stem_name, countries)),
        locations=set(map(_stem_name_word, [*AddressProvider.city_names, *extra_locations])),
    )


UKRAINIAN_TEMPLATES = PhraseTemplates(_classify_entity, _TEMPLATES_BY_TYPE, _VALUES_BY_SLOT)
