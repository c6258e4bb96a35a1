"""How much of a text fits into the bytes that a client accepts."""

import pytest

from stockade.calls.reply_size import fitting_chars, json_bytes


@pytest.mark.parametrize("character", ["a", "\n", "\x01", "中", "😀"])
def test_a_text_is_whole_exactly_if_its_json_fits(character):
    for length in range(130):
        text = character * length
        chars = fitting_chars(text, 120)
        assert json_bytes(text[:chars]) <= 120
        assert (chars == length) == (json_bytes(text) <= 120)
