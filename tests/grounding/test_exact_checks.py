"""Tests of the exact checks of names, numbers, quantities, dates and times."""

import datetime
import random
import time

import pytest

from jaxsyn.grounding.exact_checks import ExactChecker
from jaxsyn.text.assertions import find_assertions


def find_mismatches(document, response):
    """Returns the text and kind of each mismatch, after checking its offsets."""
    mismatches = ExactChecker(document).find_mismatches(response)
    assert all(response[mismatch.start : mismatch.end] == mismatch.text for mismatch in mismatches)
    return [(mismatch.text, mismatch.kind) for mismatch in mismatches]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("2024-03-05", "March 5, 2024"),
        ("05.03.2024", "5 березня 2024 року"),
        ("on the fifth of March", "on Mar. 5th"),
        ("from 3 to 5 March", "March 3-5"),
        ("at 14:30", "at 2:30 p.m."),
        ("о 21:00", "о 9 вечора"),
        ("5 mg", "5 milligrams"),
        ("5 mg", "0.005 g"),
        ("5 мг", "п'ять міліграмів"),
        ("2 hours", "120 minutes"),
        ("1 hour 30 minutes", "90 minutes"),
        ("2-3 hours", "120 to 180 minutes"),
        ("5 miles", "8 km"),
        ("$5", "5 dollars"),
        ("USD 5", "five US dollars"),
        ("7 тис. грн", "₴7000"),
        ("£5m", "5 million pounds"),
        ("-5", "minus five"),
        ("−5 °C", "5 degrees below zero"),
        ("a change of -5%", "it fell 5%"),
        ("3-5", "from 3 to +5"),
        ("dose: 5", "5 g"),
        ("60°F", "16°C"),
        ("-4°F", "-20°C"),
        ("in Goleta, CA", "in Goleta, California"),
        ('{"name": "Jos\\u00e9"}', "He is José."),
        ("He met O&#39;Neil.", "He met **O'Neil**."),
    ],
)
def test_equivalent_forms_support_each_other(first, second):
    assert find_mismatches(first, second) == []
    assert find_mismatches(second, first) == []


@pytest.mark.parametrize(
    ("document", "response"),
    [
        ("2024-03-05", "on Tuesday, 5 March"),
        ("2024-03-05T14:30:00Z", "in March 2024 at 2:30 pm"),
        ("It opened in 2024, on 5 March.", "on March 5, 2024"),
        ("On 2 May we heard that five people died in March.", "In March 5 people died."),
        ("Mon-Fri 11:30-22:0", "from Monday to Friday until 10 pm"),
        ("It opens at nine and closes at 5 pm.", "at 9:00 am"),
        ("It took half an hour and cost $30.", "30 minutes"),
        ("$3-5 million", "$3 million"),
        ("rate: 0.05", "5%"),
        ("Half of the seats are free.", "50% are free."),
        ("2024-03-05T14:30:00Z", "at 14:30 UTC"),
        ('{"WiFi": "free", "stars": 4}', "In JSON format, it has free Wi-Fi and 4 out of 5 stars."),
        ("They fund NGOs.", "They fund Non-Governmental Organizations."),
        ("Ann met Bob.", "The two leaders met."),
        ("Monday, Tuesday, Wednesday, Thursday, Friday, Saturday, Sunday", "It opens seven days a week."),
        ("It rained.", "It rained [12] [doc3] (Source: Report2021.pdf, p. 7). See https://example.com/9."),
        ("5 mg", '{"Line1 Dose": "5 mg", "confidence": 0.9}'),
        ("5 mg", "| # | Daily Dose |\n|---|---|\n| 1 | 5 mg |"),
        ("The dose is 5 mg.", "Doses:\n-5 mg"),
    ],
)
def test_supported_response_has_no_mismatch(document, response):
    assert find_mismatches(document, response) == []


@pytest.mark.parametrize(
    ("document", "value"),
    [
        ("5 mg", "5 g"),
        ("5 mg on 5 March at 5 pm", "five grams"),
        ("5 кг", "5 км"),
        ("$5", "5 euros"),
        ("$3-5 million", "€5 million"),
        ("7 тис. грн", "7 тис. доларів"),
        ("5%", "5 percentage points"),
        ("5 відсотків", "5 відсоткових пунктів"),
        ("60 mph", "60 km/h"),
        ("-5", "+5"),
        ("-5°C", "5°C"),
        ("60°F", "60°C"),
        ("The balance is $5.", "-$5"),
        ("14:30", "2:30 am"),
        ("9 pm", "9 am"),
        ("5 March and 6 April", "March 6"),
        ("2024-03-05", "2024-05-03"),
        ("March 2023 and April 2024", "March 2024"),
        ("5 березня", "5 квітня"),
    ],
)
def test_other_unit_sign_date_or_time_is_a_conflict(document, value):
    assert find_mismatches(document, f"It was {value} then.") == [(value, "conflict")]


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ("Then Okonkwo took 7 mg with 12 others.", [("Okonkwo", "name"), ("7", "number"), ("12", "number")]),
        ("Ann moved to Idaho with 64 GB.", [("Idaho", "name"), ("64", "number")]),
        ("It was on March 5, 2024.", [("2024", "number")]),
        ('{"patient": "Mr Jos\\u00e9", "dose": "5 g"}', [("Jos\\u00e9", "name"), ("5 g", "conflict")]),
        ("**Ann** &amp; *Ann* took <b>5 g</b> [1].", [("5 g", "conflict")]),
    ],
)
def test_mismatches_have_raw_offsets(response, expected):
    assert find_mismatches("Ann took 5 mg on 5 March.", response) == expected


def test_formatted_datetimes_match_only_the_same_datetime():
    formats = ["%Y-%m-%dT%H:%M:00", "%B %d, %Y at %I:%M %p", "%d %b %Y, %I.%M%p", "%d.%m.%Y %I:%M %p"]
    generator = random.Random(0)
    for _ in range(200):
        moment = datetime.datetime(2000, 1, 1) + datetime.timedelta(minutes=generator.randrange(10**7))
        document = moment.strftime(generator.choice(formats))
        response_format = generator.choice(formats)
        assert find_mismatches(document, moment.strftime(response_format)) == []
        other_moment = moment + generator.choice([datetime.timedelta(days=1), datetime.timedelta(hours=12)])
        mismatches = find_mismatches(document, other_moment.strftime(response_format))
        assert {kind for _, kind in mismatches} == {"conflict"}, (document, other_moment)


def test_random_text_supports_itself():
    words = ["5", "-5", "12", "2024", "1,250", "3.5", "$7", "9:30", "3/4", "mg", "hours", "%", "pm", "million", "m"]
    words += ["March", "May", "березня", "minus", "to", "and", "was", "fell", "Okonkwo", "two", "first", "in", "4th"]
    generator = random.Random(0)
    for _ in range(1000):
        text = " ".join(generator.choices(words, k=generator.randint(1, 10)))
        assert find_mismatches(text, text) == [], text


@pytest.mark.parametrize(
    "fragment", [" ", "\n", "**a ", "[a](", "<a b=", "<!--", "<table>", '{"a":', '["', "a|\n", "1,", "while ", "(doc1"]
)
def test_repetitive_input_takes_linear_time(fragment):
    def measure_seconds(length):
        text = f"x{fragment * (length // len(fragment))}x"
        start_time = time.process_time()
        ExactChecker(text).find_mismatches(text)
        find_assertions(text)
        return time.process_time() - start_time

    # Quadratic time would give a ratio of 100.
    assert measure_seconds(2000) * 30 + 0.2 > measure_seconds(20000)
