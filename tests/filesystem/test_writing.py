import os
import signal
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stockade.attacks.session import Result
from stockade.filesystem.arguments import Change
from stockade.filesystem.worker import edits
from stockade.filesystem.worker.diff import unified
from support import descendants, eventually, plant, workers


def edit(fs, path, old, new, **options):
    return fs.call("edit_file", path=path, edits=[{"oldText": old, "newText": new, **options}])


@pytest.mark.parametrize(
    ("before", "old", "new", "after"),
    [
        (b"a\r\nb\r\nc\n", "b", "B", b"a\r\nB\r\nc\n"),
        (b"a\r\nb\r\nc\r\n", "a\nb", "a\nx\ny\nb", b"a\r\nx\r\ny\r\nb\r\nc\r\n"),
        (b"a\r\nb\nc\r\n", "a\nb\nc", "a\nb\nC", b"a\r\nb\nC\r\n"),
        (b"a\r\nb", "b", "b\nc", b"a\r\nb\r\nc"),
        (b"a\r\nb\r\n", "a\r\n", "a\n", b"a\nb\r\n"),
        (b"caf\xe9 old\n", "old", "new", b"caf\xe9 new\n"),
        (b"\xef\xbb\xbfold", "old", "new", b"\xef\xbb\xbfnew"),
        (b"x\n", "x", "pid=$$ all=$& \\1", b"pid=$$ all=$& \\1\n"),
        (b"  if a:\n    b\n", "if a:\n  b", "if a:\n  c\nd", b"  if a:\n    c\n  d\n"),
        (b"if a:\n  b\n", "    if a:\n      b\n", "    if a:\n      c\n", b"if a:\n  c\n"),
        (b"    a = 1\n", "a = 1", "a = 1\n    b = 2", b"    a = 1\n    b = 2\n"),
    ],
)
def test_an_edit_changes_only_what_it_names(fs, here, before, old, new, after):
    result = edit(fs, plant(here, {"f": before}) / "f", old, new)
    assert result.text.startswith("```diff\n"), result.text
    assert (here / "f").read_bytes() == after


@pytest.mark.parametrize(
    ("before", "old", "new", "words"),
    [
        (b"x\ny\nx\n", "x", "z", "at lines 1, 3"),
        (b"aaa", "aa", "b", "more than once"),
        (b"one\ndef total(a):\nthree\n", "def totl(a):", "z", "2: def total(a):"),
        (b"\tif a:\n\t\tb\n", "  if a:\n    b", "  if a:\n    c", "indentation"),
        (b"    a = 1\n", "a = 1", "a = 1\nb = 2", "indentation"),
        (b"caf\xe9 old", "old", "né", "not UTF-8"),
        (b"x", "", "y", "empty"),
    ],
)
def test_a_doubtful_edit_is_an_error_and_changes_nothing(fs, here, before, old, new, words):
    result = edit(fs, plant(here, {"f": before}) / "f", old, new)
    assert result.failed and words in result.text
    assert (here / "f").read_bytes() == before


def test_edits_apply_all_or_none_and_a_dry_run_never_writes(fs, here):
    path = plant(here, {"f": "a a\n"}) / "f"
    good = {"oldText": "a", "newText": "b", "replaceAll": True}
    assert fs.call("edit_file", path=path, edits=[good, {"oldText": "q", "newText": ""}]).failed
    assert "Did you mean 'dryRun'?" in fs.call("edit_file", path=path, edits=[good], dry_run=True).text
    assert "@@ -1,1 +1,1 @@\n-a a\n+b b\n```" in fs.call("edit_file", path=path, edits=[good], dryRun=True).text
    assert path.read_text() == "a a\n"
    fs.call("edit_file", path=path, edits=[good])
    assert path.read_text() == "b b\n"


@pytest.mark.parametrize("old", ["  a\n", "    a\n"], ids=["exact", "other indentation"])
def test_too_many_matches_change_nothing(fs, here, old):
    edits = [{"oldText": old, "newText": old.replace("a", "b"), "replaceAll": True}]
    plant(here, {"few": "  a\n" * 3, "many": "  a\n" * 100_001})
    fs.call("edit_file", path=here / "few", edits=edits)
    assert (here / "few").read_text() == "  b\n" * 3
    assert "matches over 100000 times" in fs.call("edit_file", path=here / "many", edits=edits).text
    assert "b" not in (here / "many").read_text()


def test_parallel_edits_all_land_whatever_the_file_is_called(fs, here):
    path = plant(here, {"f": "".join(f"<{n}>\n" for n in range(20))}) / "f"
    (here / "link").symlink_to("f")
    requests = [
        fs.begin_call("edit_file", path=here / ("f", "link")[n % 2], edits=[{"oldText": f"<{n}>", "newText": f"{n}"}])
        for n in range(20)
    ]
    assert not any(Result(fs.wait(request)).failed for request in requests)
    assert path.read_text().split() == [str(n) for n in range(20)]
    assert (here / "link").is_symlink()


_lines = st.lists(st.sampled_from(["a\n", "b\n", "c\n", "\n", "d"]), max_size=30).map("".join)


@given(old=_lines, new=_lines)
def test_the_diff_is_one_that_git_can_apply(tmp_path_factory, old, new):
    folder = plant(tmp_path_factory.getbasetemp() / "patch", {"f": old})
    if lines := list(unified(old, new)):
        patch = "\n".join(["--- a/f", "+++ b/f", *lines, ""])
        subprocess.run(["git", "apply", "--whitespace=nowarn"], input=patch, text=True, cwd=folder, check=True)
    assert (folder / "f").read_text() == new


@given(st.lists(st.sampled_from(["\n", "\r\n"]), min_size=2, max_size=8), st.data())
def test_an_edit_keeps_every_line_ending(endings, data):
    row = data.draw(st.integers(0, len(endings) - 2))
    text = "".join(f"<{n}>{ending}" for n, ending in enumerate(endings))
    change = Change(old_text=f"<{row}>\n<{row + 1}>", new_text=f"<{row}>\nnew")
    assert edits.apply(text, [change], 1000) == text.replace(f"<{row + 1}>", "new")


def test_the_mode_survives_every_kind_of_write(fs, here):
    (path := plant(here, {"run.sh": "a"}) / "run.sh").chmod(0o750)
    edit(fs, path, "a", "b")
    assert fs.call("write_file", path=path, content="c").text == f"Successfully wrote to {path}"
    fs.call("write_file", path=path, content="d", append=True)
    assert (path.read_text(), path.stat().st_mode & 0o777, os.listdir(here)) == ("cd", 0o750, ["run.sh"])
    path.chmod(0o444)
    assert "read-only" in fs.call("write_file", path=path, content="e").text
    assert "create_directory" in fs.call("write_file", path=here / "no/f", content="").text


def test_a_groups_rights_do_not_pass_to_the_users_own_group(fs, here):
    # Only root can give a file to a group that it is not in.
    for group, mode in [(os.getegid(), 0o660), *[(12345, 0o600)] * (os.geteuid() == 0)]:
        (path := plant(here, {"shared": "a"}) / "shared").chmod(0o660)
        os.chown(path, -1, group)
        fs.call("copy_file", source=path, destination=(copy := here / f"copy-{group}"))
        edit(fs, path, "a", "b")
        for file, expected in [(path, ("b", group, 0o660)), (copy, ("a", os.getegid(), mode))]:
            assert (file.read_text(), file.stat().st_gid, file.stat().st_mode & 0o777) == expected


def test_a_team_keeps_its_rights_in_its_setgid_folder(fs, here):
    os.chown(here, -1, team := 12345 if os.geteuid() == 0 else os.getegid())
    here.chmod(0o2770)
    (path := plant(here, {"shared": "a"}) / "shared").chmod(0o660)
    edit(fs, path, "a", "b")
    assert (path.read_text(), path.stat().st_gid, path.stat().st_mode & 0o777) == ("b", team, 0o660)


def test_a_full_disk_leaves_the_old_file(start, tmp_path):
    small = ["bwrap", "--unshare-user", "--dev-bind", "/", "/", "--die-with-parent", "--size", "1000000", "--tmpfs"]
    session = start("filesystem", tmp_path, prefix=[*small, str(tmp_path), "--cap-add", "ALL"])
    assert not session.call("write_file", path="f", content="old").failed
    assert "No space left" in session.call("write_file", path="f", content="x" * 2_000_000).text
    assert session.call("read_text_file", path="f").text == "old"
    assert session.call("list_directory", path=".").text == "[FILE] f"


def test_a_worker_killed_in_mid_write_leaves_the_old_file(start, tmp_path):
    with open(tmp_path / "f", "wb") as file:
        file.truncate(2 << 30)
    os.link(tmp_path / "f", tmp_path / "twin")  # so that an append must copy it
    session = start("filesystem", tmp_path)
    session.call("list_directory", path=".")
    [worker] = workers(session)
    request = session.begin_call("write_file", path="f", content="x", append=True)

    eventually(lambda: list(tmp_path.glob(".stockade-transit-*")))
    os.kill(worker, signal.SIGKILL)
    assert Result(session.wait(request)).failed
    assert ((tmp_path / "f").stat().st_size, sorted(os.listdir(tmp_path))) == (2 << 30, ["f", "twin"])
    assert worker not in descendants(session.process.pid)


def test_moves(fs, here):
    plant(here, {"a": "A", "b": "B", "tree/sub/x": "X"})
    (here / "link").symlink_to("a")
    (here / "tree/link").symlink_to("sub/x")
    (here / "tree/sub/x").chmod(0o750)
    assert "already exists" in fs.call("move_file", source=here / "a", destination=here / "b").text
    assert "inside" in fs.call("move_file", source=here / "tree", destination=here / "tree/sub/y").text
    fs.call("move_file", source=here / "link", destination=here / "moved")
    assert (os.readlink(here / "moved"), (here / "a").read_text(), (here / "b").read_text()) == ("a", "A", "B")
    other = here.parent.parent / "two" / here.name
    assert (
        fs.call("move_file", source=here / "tree", destination=other).text
        == f"Successfully moved {here}/tree to {other}"
    )
    assert ((other / "link").read_text(), (other / "sub/x").stat().st_mode & 0o777) == ("X", 0o750)
    assert not (here / "tree").exists()


def test_copies_and_deletions(fs, here):
    plant(here, {"tree/a": "A", "tree/.env": "SECRET"})
    assert fs.call("copy_file", source=here / "tree", destination=here / "copy").notice == "Left out 1 hidden entries."
    assert os.listdir(here / "copy") == ["a"]
    assert "recursive" in fs.call("delete_file", path=here / "copy").text
    assert not fs.call("delete_file", path=here / "copy", recursive=True).failed
    assert fs.call("delete_file", path=here.parent, recursive=True).text.startswith("Access denied")
    assert os.listdir(here) == ["tree"]
