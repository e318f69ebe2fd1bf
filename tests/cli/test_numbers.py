"""Numbers on the command line, as people type them."""

from argparse import ArgumentTypeError

import pytest
from hypothesis import given
from hypothesis import strategies as s

from sparsetensor.cli import numbers

SIZE, COUNT, FRACTION = numbers.size, numbers.count(10**12), numbers.fraction
MEMORY = numbers.amount(numbers.BYTES, "GB", plausible=(0.001, 5000))
LINK = numbers.amount(numbers.BITS_PER_SECOND, "Gbit/s", plausible=(0.001, 1e6))
LATENCY = numbers.amount(numbers.SECONDS, "us", plausible=(0.01, 1e7))


@pytest.mark.parametrize(
    ("parse", "meanings"),
    [
        (SIZE, {"80GB": 80e9, "80 GiB": 80 * 2**30, "512M": 512e6, "1.5gb": 15e8, "1e9": 1e9, "7 B": 7}),
        (COUNT, {"7e9": 7e9, "7B": 7e9, "1.3b": 13e8, "1,024": 1024, "4k": 4000, "4Ki": 4096, "125M": 125e6}),
        (COUNT, {"1_024": 1024, "+8": 8, " 8 ": 8, "008": 8, "8.0": 8}),
        (numbers.count(10**6, k=1024), {"4k": 4096, "4K": 4096, "1M": 10**6}),
        (FRACTION, {"90%": 0.9, "99.9 %": 0.999, "0.9": 0.9, ".5": 0.5, "0": 0, "9e-1": 0.9}),
        (MEMORY, {"80": 80, "80.": 80, "80GB": 80, "80e9B": 80, "81920MiB": 85.89934592, "1PB": 1e6}),
        (LINK, {"100": 100, "100G": 100, "100Gbps": 100, "100 Gb/s": 100, "25GB/s": 200, "200Mbit": 0.2}),
        (LATENCY, {"20": 20, "20us": 20, "20µs": 20, "1.5ms": 1500, "2e-5s": 20}),
    ],
)
def test_numbers_are_understood(parse, meanings):
    assert {word: parse(word) for word in meanings} == meanings


@pytest.mark.parametrize("parse", [SIZE, COUNT, FRACTION, MEMORY])
def test_what_could_be_misread_is_refused(parse):
    for word in ("", ".", "GB", "-1", "nan", "inf", "0,9", "0,900", "1,5", "1,0245", "1e999999999", "8 cats"):
        with pytest.raises(ArgumentTypeError, match="must be"):
            parse(word)


@pytest.mark.parametrize(("parse", "word"), [(MEMORY, "80e9"), (MEMORY, "81920"), (LATENCY, "2e-5")])
def test_a_bare_number_in_another_unit_is_questioned(parse, word, capsys):
    assert parse(word) == float(word) and "Did you mean that?" in capsys.readouterr().err


@given(s.integers(1, 10**12), s.floats(1e-30, 1, exclude_max=True))
def test_pythons_own_spellings_keep_their_meaning(whole, part):
    assert COUNT(str(whole)) == COUNT(f"{whole:,}") == SIZE(f"{whole:_}") == whole
    assert FRACTION(repr(part)) == part


@given(s.text("0123456789.,_eE+-% kGiB²٣", max_size=8))
def test_any_word_is_read_or_refused(word):
    for parse in (SIZE, COUNT, FRACTION, MEMORY):
        try:
            assert parse(word) >= 0
        except ArgumentTypeError as error:
            assert repr(word) in str(error)
