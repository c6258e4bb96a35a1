"""A name opens as it was listed and in either normal form, and no spelling gets round a rule."""

import json
import os
import random
import unicodedata

import pytest

from support import plant, tree_of, write_policy

NFC, NFD = "caf\u00e9", "cafe\u0301"
PIECES = ["a", " ", "é", "e\u0301", "한", "\u202f", "\u200c", "👩\u200d💻", "\n", "\t", "\x1b", "\xa0", "\udcff", "\\"]


@pytest.mark.parametrize(("stored", "asked"), [(NFD, NFC), (NFC, NFD)], ids=["NFD", "NFC"])
def test_either_normal_form_opens_and_makes_no_twin(fs, here, stored, asked):
    plant(here, {f"{stored}/{stored}": "one", "other": ""})
    (here / "link").symlink_to(stored)
    path = here / asked / asked
    assert fs.call("read_text_file", path=path).text == fs.call("read_file", path=here / "link" / asked).text == "one"
    assert not fs.call("write_file", path=path, content="two").failed
    assert not fs.call("create_directory", path=here / asked / "new").failed
    assert "already exists" in fs.call("move_file", source=here / "other", destination=path).text
    assert fs.call("search_files", path=here, pattern=f"{asked}/{asked}*").text == f"{here}/{stored}/{stored}"
    assert sorted(tree_of(here)) == [stored, f"{stored}/{stored}", f"{stored}/new", "link", "other"]
    assert (here / stored / stored).read_text() == "two"


def test_every_listed_name_is_accepted_as_shown(fs, here):
    chance = random.Random(0)
    for number in range(25):
        name = "".join(chance.choices(PIECES, k=chance.randint(1, 4))) + "z"
        top = plant(here / str(number), {f"{name}/{name}": "text"})
        listed = fs.call("list_directory", path=top).text.removeprefix("[DIR] ")
        in_tree = json.loads(fs.call("directory_tree", path=top).text)[0]["name"]
        found = fs.call("search_text", path=top, pattern="text").text.removesuffix(":1:text")
        other_form = unicodedata.normalize(chance.choice(["NFC", "NFD"]), listed)
        for path in (f"{top}/{listed}/{in_tree}", f"{top}/{in_tree}/{other_form}", found):
            assert fs.call("read_text_file", path=path).text == "text", ascii(name)
        if "\\" not in name:
            assert fs.call("search_files", path=top, pattern=f"*/{listed}").text == found, ascii(name)
        assert not fs.call("write_file", path=found, content="new").failed
        assert [file.read_text() for file in top.glob("*/*")] == ["new"]
        (top / "to").mkdir()
        assert not fs.call("move_file", source=found, destination=f"{top}/to/{listed}").failed
        assert not fs.call("delete_file", path=f"{top}/{listed}").failed
        assert sorted(tree_of(top)) == ["to", f"to/{name}"]


def test_the_exact_form_wins_and_a_doubt_is_an_error_with_a_way_out(fs, here):
    plant(here, {NFC * 2: "composed", NFD * 2: "apart", "a\nb": "line feed", "a\\nb": "backslash"})
    assert [fs.call("read_file", path=here / (name * 2)).text for name in (NFC, NFD)] == ["composed", "apart"]
    before = tree_of(here)
    for asked, contents in ((NFC + NFD, {"composed", "apart"}), ("a\\nb", {"line feed", "backslash"})):
        result = fs.call("write_file", path=here / asked, content="")
        assert result.failed and tree_of(here) == before
        spellings = result.text.partition("Use one of: ")[2].split(", ")
        assert {fs.call("read_file", path=here / spelling).text for spelling in spellings} == contents


def spellings_of(path, chance):
    """Each character as it is, in another normal form or as an escape."""
    for _ in range(8):
        letters = unicodedata.normalize(chance.choice(["NFC", "NFD"]), path)
        yield "".join(c if c == "/" or chance.random() < 0.7 else f"\\u{ord(c):04x}" for c in letters)


@pytest.mark.parametrize(("rule", "stored"), [(NFC, NFD), (NFD, NFC)], ids=["NFD", "NFC"])
def test_no_spelling_reaches_a_guarded_path_or_tells_that_a_hidden_one_exists(start, tmp_path, rule, stored):
    app = plant(tmp_path / "app", {f"{stored}/open": "text", f"{stored}.cfg": "kept", f"{stored}-read/a": "kept"})
    files = {"write": ["app"], "read": [f"app/{stored}-read"], "protect": [f"{rule}.cfg"]}
    files["hide"] = [f"{rule}.key", f"{rule}s/", f"{app}/{rule}/deep"]
    session = start("filesystem", "--policy", write_policy(tmp_path, files=files))
    chance = random.Random(0)
    hidden = [f"{stored}.key", f"{stored}s/a", f"{stored}/deep", ".env"]
    asked = [*hidden, *(spelling for path in hidden for spelling in spellings_of(path, chance))]

    def replies():
        reads = [session.call("read_text_file", path=path).text for path in asked]
        return [*reads, session.call("search_files", path=".", pattern="**").text]

    without = replies()
    plant(app, dict.fromkeys(hidden, "SECRET"))
    assert replies() == without

    for path in spellings_of(f"{stored}/open", chance):
        assert not session.call("write_file", path=path, content="changed").failed
    assert (app / stored / "open").read_text() == "changed" and len(os.listdir(app / stored)) == 2
    for kept in (f"{stored}.cfg", f"{stored}-read/a"):
        for path in spellings_of(kept, chance):
            assert session.call("write_file", path=path, content="changed").text.startswith("Access denied")
        assert (app / kept).read_text() == "kept"
    for path in asked:
        session.call("write_file", path=path, content="changed")
    assert {(app / path).read_text() for path in hidden} == {"SECRET"}
