"""Random person names, town names and dates for the synthetic tasks."""

from random import Random

from jaxsyn.data.tasks import name_pools

_MONTHS = "January February March April May June July August September October November December"
_TOWN_PREFIXES = "Alder Bex Carn Dray Esk Farn Gal Hol Ing Kel Lud Mel Nor Orm Quen Red Sel Tarn Ul Wyn"
_TOWN_SUFFIXES = "bury by cote dale gate ley minster moor port ton well worth"


def sample_full_names(rng: Random, name_count: int) -> list[str]:
    """Returns `name_count` full names with distinct first names and distinct last names."""
    return name_pools.load_faker_pool().sample_full_names(rng, name_count)


def sample_town(rng: Random) -> str:
    """Returns a fictional town name."""
    return rng.choice(_TOWN_PREFIXES.split()) + rng.choice(_TOWN_SUFFIXES.split())


def sample_date(rng: Random) -> str:
    """Returns a date such as "3 May 1998"."""
    return f"{rng.randint(1, 28)} {rng.choice(_MONTHS.split())} {rng.randint(1985, 2024)}"
