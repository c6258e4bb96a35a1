"""A plain name is looked up and not matched, which must find what its regular expression would."""

import re
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stockade_policy.patterns import Patterns, composed, gitignore, literal

EVERY_CHARACTER = "".join(map(chr, range(sys.maxunicode + 1)))
LETTERS = "aAiIkKsS.- _\n\u0130\u0131\u017f\u212a\u0301\xe1"


def test_each_character_that_counts_as_an_ascii_letter_is_found_as_that_letter():
    for character in re.findall(r"(?i)[a-z]", EVERY_CHARACTER):
        letter = re.search(character, "abcdefghijklmnopqrstuvwxyz", re.IGNORECASE)[0]
        assert Patterns((gitignore(f".x{letter}", ("/",)),)).match(f"/project/.x{character}", is_dir=False)


@pytest.mark.parametrize("fold_case", [True, False])
@given(st.text(LETTERS, min_size=1, max_size=2), st.text(LETTERS, min_size=1, max_size=2))
def test_a_name_matches_exactly_if_its_expression_does(fold_case, ruled, name):
    pattern = literal(f"/project/{ruled}", "a rule")
    flags = re.IGNORECASE if fold_case else 0
    for tried in (name, ruled, ruled.upper()):
        expected = any(re.fullmatch(pattern.last, each, flags) for each in (tried, composed(tried)))
        assert bool(Patterns((pattern,), fold_case).entry(f"/project/{tried}", is_dir=False)) == expected


@pytest.mark.parametrize("texts", [("a.key", "!*.key"), ("*.key", "!a.key"), ("a.key", "*.key", "!A.KEY")])
def test_the_last_pattern_wins_among_plain_and_wild_ones(texts):
    def matches(order):
        return Patterns(tuple(gitignore(text, ("/",)) for text in order)).match("/a.key", is_dir=False)

    assert not matches(texts)
    assert matches(texts[::-1])
