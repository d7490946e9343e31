"""The `records` and `unanswerable` tasks: lookup of field values in generated records."""

from collections.abc import Callable
from random import Random

from jaxsyn.data.tasks.synthetic import random_values
from jaxsyn.data.tasks.synthetic.problems import Problem

_Rows = dict[str, dict[str, str]]  # person name -> field name -> field value


def _make_number_sampler(min_value: int, max_value: int, template: str = "{}") -> Callable[[Random], str]:
    return lambda rng: template.format(rng.randint(min_value, max_value))


_FIELD_SAMPLERS_BY_TITLE: dict[str, dict[str, Callable[[Random], str]]] = {
    "Deliveries": {
        "delivery date": random_values.sample_date,
        "parcel weight": _make_number_sampler(11, 950, "{} kg"),
        "tracking number": _make_number_sampler(10_000, 999_999),
        "destination": random_values.sample_town,
    },
    "Clinic visits": {
        "visit date": random_values.sample_date,
        "age": _make_number_sampler(19, 94, "{} years"),
        "pulse": _make_number_sampler(48, 130, "{} bpm"),
        "daily dose": _make_number_sampler(15, 800, "{} mg"),
    },
    "Invoices": {
        "due date": random_values.sample_date,
        "balance": _make_number_sampler(120, 48_000, "${:,}"),
        "invoice number": _make_number_sampler(1000, 99_999),
        "discount": _make_number_sampler(3, 45, "{} percent"),
    },
    "Staff": {
        "start date": random_values.sample_date,
        "salary": _make_number_sampler(21_000, 140_000, "£{:,}"),
        "phone extension": _make_number_sampler(200, 9999),
        "office": random_values.sample_town,
    },
}


def generate_record_problem(rng: Random) -> Problem:
    """Returns a question about one or two fields of a record."""
    return _generate_problem(rng, is_answerable=True)


def generate_unanswerable_problem(rng: Random) -> Problem:
    """Returns a question that is unanswerable with probability 0.5, so that training does not reward all refusals."""
    return _generate_problem(rng, is_answerable=rng.random() < 0.5)


def _generate_problem(rng: Random, *, is_answerable: bool) -> Problem:
    table_title, field_samplers = rng.choice(list(_FIELD_SAMPLERS_BY_TITLE.items()))
    *included_fields, omitted_field = rng.sample(list(field_samplers), len(field_samplers))
    *included_names, omitted_name = random_values.sample_full_names(rng, rng.randint(3, 5))
    rows = {
        person_name: {field_name: field_samplers[field_name](rng) for field_name in included_fields}
        for person_name in included_names
    }
    format_rows = rng.choice((_format_rows_as_prose, _format_rows_as_list, _format_rows_as_table))
    context = f"{table_title}\n{format_rows(rows)}"
    query_name = rng.choice(included_names)
    query_fields = rng.sample(included_fields, rng.randint(1, 2))
    if not is_answerable:
        query_name, query_fields = rng.choice([(omitted_name, query_fields[:1]), (query_name, [omitted_field])])
    verb = "are" if len(query_fields) > 1 else "is"
    query = f"What {verb} the {_join_phrases(query_fields)} of {query_name}?"
    if not is_answerable:
        return Problem(context, query, f"The records do not give the {query_fields[0]} of {query_name}.", needs=())
    answer_row = {field_name: rows[query_name][field_name] for field_name in query_fields}
    answer_values = list(answer_row.values())
    all_values = [row[field_name] for row in rows.values() for field_name in query_fields]
    distractors = [field_value for field_value in all_values if field_value not in _join_phrases(answer_values)]
    answer = _format_sentence(query_name, answer_row, "is")
    return Problem(context, query, answer, needs=answer_values, traps=distractors)


def _join_phrases(phrases: list[str]) -> str:
    """Returns "a", "a and b" or "a, b and c"."""
    return " and ".join(filter(None, [", ".join(phrases[:-1]), phrases[-1]]))


def _format_sentence(person_name: str, row: dict[str, str], verb: str) -> str:
    clauses = [f"the {field_name} {verb} {field_value}" for field_name, field_value in row.items()]
    return f"For {person_name}, {_join_phrases(clauses)}."


def _format_rows_as_prose(rows: _Rows) -> str:
    return " ".join(_format_sentence(person_name, row, "was recorded as") for person_name, row in rows.items())


def _format_rows_as_list(rows: _Rows) -> str:
    return "\n".join(f"- {person_name}: {'; '.join(map(' '.join, row.items()))}" for person_name, row in rows.items())


def _format_rows_as_table(rows: _Rows) -> str:
    header = ["name", *next(iter(rows.values()))]
    table_rows = [[person_name, *row.values()] for person_name, row in rows.items()]
    return "\n".join(" | ".join(cells) for cells in [header, *table_rows])
