import re

import pytest

from stockade.filesystem.arguments import SearchText
from stockade.filesystem.worker import grep
from support import plant

# U+0A41, U+4100 and U+010A put the bytes of a line feed where there is none.
TEXT = "one \u0a41\u4100\u0a41\u010a\r\ntwo 😀\r\nthree\r\n"


@pytest.fixture(params=["utf-16-le", "utf-16-be"])
def wide(request):
    return lambda text: f"\ufeff{text}".encode(request.param)


def test_it_reads_as_the_same_text_in_utf_8_does(fs, here, wide):
    plant(here, {"wide": wide(TEXT), "plain": TEXT, "empty": wide("")})
    for part in ({}, {"head": 1}, {"tail": 2}, {"tail": 9}, {"offset": 1, "limit": 1}, {"offset": 9}):
        ours, expected = (fs.call("read_text_file", path=here / name, **part).blocks for name in ("wide", "plain"))
        assert ours == expected
    assert fs.call("read_text_file", path=here / "empty").blocks == [""]


def test_following_the_notices_gives_the_whole_file(fs, here, wide):
    content = "😀é" * 40_000 + "\n" + "line\n" * 20_000
    path, pages, arguments = plant(here, {"f": wide(content)}) / "f", [], {}
    while arguments or not pages:
        result = fs.call("read_text_file", path=path, **arguments)
        pages.append(result.text)
        arguments = {name: int(value) for name, value in re.findall(r"(\w*ffset): (\d+)", result.notice)}
    assert "".join(pages) == content


def test_it_is_searched_and_binary_files_are_counted(fs, here, wide):
    plant(here, {"log": wide(TEXT), "bin": b"\0two", "unmarked": wide(TEXT)[2:]})
    result = fs.call("search_text", path=here, pattern="^two 😀$")
    assert result.blocks == [f"{here}/log:2:two 😀", "Skipped 2 binary files."]
    assert fs.call("search_text", path=here / "log", pattern="^one").text.startswith(f"{here}/log:1:one")
    assert "binary" in fs.call("search_text", path=here / "bin", pattern="two").text


def test_a_search_counts_lines_across_blocks(tmp_path, wide, monkeypatch):
    monkeypatch.setattr(grep, "BLOCK", 32)
    with open(plant(tmp_path, {"f": wide(TEXT * 5)}) / "f") as file:
        found = list(grep.matches(file.fileno(), "f", grep.Finder(SearchText(path="f", pattern="😀")), 0))
    assert found == [f"f:{line}:two 😀" for line in range(2, 16, 3)]


def test_an_edit_keeps_the_encoding_or_changes_nothing(fs, here, wide):
    plant(here, {"good": wide(TEXT), "torn": wide(TEXT)[:-1]})
    edits = [{"oldText": "two 😀\n", "newText": "zwölf\nmore\n"}]
    assert "+zwölf" in fs.call("edit_file", path=here / "good", edits=edits).text
    assert (here / "good").read_bytes() == wide(TEXT.replace("two 😀", "zwölf\r\nmore"))
    assert "not UTF-16" in fs.call("edit_file", path=here / "torn", edits=edits).text
    assert (here / "torn").read_bytes() == wide(TEXT)[:-1]
    assert "not UTF-16" in fs.call("read_text_file", path=here / "torn").notice
