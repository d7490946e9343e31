"""Tests of the conversion of a document to plain text."""

import json
import random

import pytest

from jaxsyn.text.json_fields import find_json_blocks
from jaxsyn.text.plain_text import convert_to_plain_text


@pytest.mark.parametrize(
    "prose",
    [
        "He left.\n\n  She stayed [1], as {usual}.\n",
        "If a<b and c>d, then 2*3*4 is in snake_case_name at C:\\new\\table.",
        'AT&T said "f*** it" and f**k | see https://example.com/a_b_c.',
        "[doctor] hi , how is the knee ?\n[patient] it's fine",
    ],
)
def test_prose_is_unchanged(prose):
    assert convert_to_plain_text(prose) == prose


@pytest.mark.parametrize(
    ("context", "expected"),
    [
        ('[{"city": "Kyiv", "temp_c": -5}, {"city": "Lviv"}]', "city: Kyiv; temp c: -5\ncity: Lviv"),
        ('Result: {"who": "Jos\\u00e9", "tags": ["a", "b"]} Done.', "Result:\nwho: José; tags: a, b\nDone."),
        ("{'hours': {'Monday': '9-17'}, 'WiFi': None, 'open': False}", "hours Monday: 9-17; WiFi: unknown; open: no"),
        ('{"name": "Ann", "pets": [{"kind": "cat"}]}', "name: Ann\nname: Ann; pets kind: cat"),
        (json.dumps({"content": json.dumps({"price": 5})}), "content:\nprice: 5"),
        ('{"a": 1, "b": 2, ...', "a: 1; b: 2\n..."),
        ("Drug | Dose\n--- | ---\n*Zinc* | 5 mg\nIron |", "Drug: Zinc; Dose: 5 mg\nDrug: Iron"),
        ("<table><tr><th>A</th><th>B</th></tr><tr><td>1</td><td>2</td></tr></table>", "A: 1; B: 2"),
        ('<a href="x">Tom</a> &amp; **Ann**<script>a < b</script><br/>[_Bo_](https://example.com)', "Tom & Ann\nBo"),
    ],
)
def test_structured_text_becomes_lines(context, expected):
    assert convert_to_plain_text(context).strip() == expected


def generate_json_value(generator, depth):
    if depth == 0 or generator.random() < 0.3:
        string = "".join(generator.choices('aї"\\\n{[:,😀', k=generator.randint(0, 6)))
        return generator.choice([string, generator.randint(-99, 99), generator.random() * 1e-9, True, None])
    values = [generate_json_value(generator, depth - 1) for _ in range(generator.randint(0, 3))]
    return values if generator.random() < 0.5 else {f"key{index}": value for index, value in enumerate(values)}


def iterate_leaves(value, keys=()):
    if isinstance(value, dict):
        for key, child in value.items():
            yield from iterate_leaves(child, (*keys, key))
    elif isinstance(value, list):
        for child in value:
            yield from iterate_leaves(child, keys)
    else:
        yield keys, value


def test_json_fields_match_the_json_module():
    generator = random.Random(0)
    for _ in range(300):
        record = {"id": 1, "data": generate_json_value(generator, 3)}
        text = f"Result: {json.dumps(record, indent=generator.choice([None, 1]))} Done."
        [block] = find_json_blocks(text)
        assert json.loads(text[block.start : block.end]) == record
        actual = [(field.keys, json.loads(text[field.value_start : field.end])) for field in block.fields]
        assert actual == list(iterate_leaves(record))
