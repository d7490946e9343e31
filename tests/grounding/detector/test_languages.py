import pytest

from jaxsyn.grounding.judges.detector import languages
from jaxsyn.grounding.verdicts import Claim

ENGLISH_CONTEXT = "The council approved the budget, and the old school will be repaired this year."
UKRAINIAN_CONTEXT = "Міська рада ухвалила бюджет і виділила кошти на ремонт школи у центрі міста."


@pytest.mark.parametrize(
    ("context", "response", "expected_languages"),
    [
        (ENGLISH_CONTEXT, "Escherichia coli, Staphylococcus aureus, Pseudomonas aeruginosa", {"en"}),
        (ENGLISH_CONTEXT, "José García Márquez, Juan Pérez, Jürgen Müller", {"en"}),
        ("metformin 500 mg bid, lisinopril 10 mg daily, atorvastatin", "42", {"en"}),
        (UKRAINIAN_CONTEXT, "Команда програла матч", {"uk"}),
        (UKRAINIAN_CONTEXT, "понад сто людей", {"uk"}),
        (UKRAINIAN_CONTEXT, ENGLISH_CONTEXT, {"uk", "en"}),
        (ENGLISH_CONTEXT, "这家公司已经倒闭了", {"en", "zh"}),
        ("Городской совет утвердил бюджет и выделил деньги на ремонт школы.", "Да", {"ru"}),
        ("", "", set()),
    ],
)
def test_identify_languages(context, response, expected_languages):
    assert languages.identify_languages(Claim(context, response)) == expected_languages
