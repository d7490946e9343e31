"""Tests of the rendering of spreadsheet number formats."""

import datetime

import pytest
from openpyxl.styles.numbers import BUILTIN_FORMATS

from jaxsyn.records.number_formats import format_value

TIMESTAMP = datetime.datetime(2024, 5, 3, 15, 7, 9)
ACCOUNTING_FORMAT = BUILTIN_FORMATS[44]


@pytest.mark.parametrize(
    ("cell_value", "number_format", "expected_text"),
    [
        (0.1 + 0.2, "General", "0.3"),
        (-1984, "General", "-1984"),
        (7, "@", "7"),
        (0.15, "0%", "15%"),
        (0.12345, "0.00%", "12.35%"),
        (10 / 3, "0.0", "3.3"),
        (2.5, "0", "3"),
        (1.005, "0.00", "1.01"),
        (-0.001, "0.0", "0.0"),
        (1.5, "0.0##", "1.5"),
        (2134, "00000", "02134"),
        (-1250.5, '"$"#,##0.00', "-$1,250.50"),
        (1250.5, "#,##0.00\\ [$€-407]", "1,250.50 €"),
        (-1234567, "#,##0;[Red](#,##0)", "(1,234,567)"),
        (1234567, '0.0,,"M"', "1.2M"),
        (-5, ACCOUNTING_FORMAT, "$(5.00)"),
        (0, ACCOUNTING_FORMAT, "$-"),
        (5551234567, "[<=9999999]###-####;(###) ###-####", "(555) 123-4567"),
        (12, 'General" kg"', "12 kg"),
        (0.00012345, "0.00E+00", "1.23E-04"),
        (99999, "0.0E+0", "1.0E+5"),
        (12345, "##0.0E+0", "12.3E+3"),
        (1.75, "# ?/?", "1 3/4"),
        (0.5, "?/8", "4/8"),
        (TIMESTAMP, "d mmmm yyyy", "3 May 2024"),
        (TIMESTAMP, "DD.MM.YY hh:mm", "03.05.24 15:07"),
        (TIMESTAMP, "[$-409]dddd, mmm d;@", "Friday, May 3"),
        (TIMESTAMP, "h:mm:ss AM/PM", "3:07:09 PM"),
        (TIMESTAMP, "mm-dd-yy", "2024-05-03"),
        (TIMESTAMP.date(), "[$-422]d mmmm yyyy", "2024-05-03"),
        (datetime.time(15, 10), "h:mm", "15:10"),
        (datetime.time(0, 2, 3, 460_000), "mm:ss.0", "02:03.5"),
        (datetime.timedelta(hours=37, minutes=5), "[h]:mm", "37:05"),
    ],
)
def test_format_value_matches_excel_display(cell_value, number_format, expected_text):
    assert format_value(cell_value, number_format) == expected_text
