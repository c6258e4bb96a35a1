import json
import os
import re
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stockade.filesystem.arguments import SearchText
from stockade.filesystem.worker import grep
from support import git, peak_megabytes, plant, workers, write_policy


@pytest.mark.parametrize(
    ("content", "arguments", "expected"),
    [
        ("red\nblue\n", {}, "red\nblue\n"),
        ("red\nblue\n", {"tail": 1}, "blue"),
        ("red\nblue", {"tail": 5}, "red\nblue"),
        ("red\r\nblue\r\n", {"head": 1}, "red"),
        ("€" * 5000 + "\nx", {"head": 1}, "€" * 5000),
        ("a\nb\nc\nd\n", {"offset": 1, "limit": 2}, "b\nc\n"),
        ("", {"tail": 1}, ""),
    ],
    ids=range(7),
)
def test_lines(fs, here, content, arguments, expected):
    assert fs.call("read_text_file", path=plant(here, {"f": content}) / "f", **arguments).blocks == [expected]


@pytest.mark.parametrize("content", ["line €\n" * 30_000, "€" * 150_000 + "\n" + "b\n" * 50_000], ids=["lines", "long"])
def test_following_the_notices_gives_the_whole_file(fs, here, content):
    path, pages, arguments = plant(here, {"f": content}) / "f", [], {}
    while arguments or not pages:
        result = fs.call("read_text_file", path=path, **arguments)
        assert len(result.text) <= 60_000
        assert result.message["result"]["structuredContent"].get("notice", "") == result.notice
        pages.append(result.text)
        arguments = {name: int(value) for name, value in re.findall(r"(\w*ffset): (\d+)", result.notice)}
    assert "".join(pages) == content


def test_a_2_gb_log_is_read_in_constant_memory(start, tmp_path):
    with open(tmp_path / "log", "wb") as log:
        log.write(b"first line\n" * 30_000)
        log.seek(2 << 30)
        log.write(b"\nlast line\n")
    # A slow host must not turn this into a test of speed.
    policy = write_policy(tmp_path, files={"read": ["."]}, filesystem={}, limits={"timeouts": {"quick": 120}})
    session = start("filesystem", "--policy", policy)
    session.timeout = 120
    assert "2.00 GB" in session.call("read_text_file", path="log").notice
    assert session.call("read_text_file", path="log", tail=1).text == "last line"
    assert session.call("read_text_file", path="log", tail=10**9).notice.startswith("Cut")
    assert session.call("read_text_file", path="log", offset=30_001).text == "last line\n"
    assert max(map(peak_megabytes, workers(session))) < 40


def test_what_is_not_text_says_what_it_is(fs, here):
    plant(here, {"bin": b"\x7fELF\0\0", "dir/x": "", "wide": "hi".encode("utf-32"), "latin": b"caf\xe9"})
    os.mkfifo(here / "fifo")
    (here / "loop").symlink_to("loop")
    kinds = {"bin": "binary", "dir": "directory", "fifo": "FIFO", "wide": "UTF-32", "no": "No such", "loop": "symbolic"}
    for name, word in {**kinds, "a\0b": "NUL", "bin/x": "Not a directory"}.items():
        result = fs.call("read_text_file", path=f"{here}/{name}")
        assert result.failed and word in result.text
    assert fs.call("read_text_file", path=here / "latin").blocks[1].startswith("Bytes that are not UTF-8")


def test_several_files_fail_one_by_one_and_share_the_reply(fs, here):
    plant(here, {"big": "x\n" * 100_000, "a": "A", ".env": "SECRET"})
    result = fs.call("read_multiple_files", paths=[here / name for name in ("big", "no", ".env", "a")])
    _, missing, hidden, small = result.text.split("\n---\n")
    assert "Error - No such file" in missing and "Error - Access denied" in hidden and small == f"{here}/a:\nA\n"
    assert not result.failed and len(result.text) <= 60_000 and "offset" in result.notice


def test_a_refused_name_cannot_pose_as_another_file(fs, here):
    plant(here, {"a": "A"})
    result = fs.call("read_multiple_files", paths=["/outside\n---\nfake:\ntext", here / "a"])
    refused, read = result.text.split("\n---\n")
    assert "Access denied" in refused and "\n" not in refused and read == f"{here}/a:\nA\n"


def test_media(fs, here):
    plant(here, {"a.MP3": b"\0\1", "b.bin": b"\0", "big.png": b"\0" * (4 << 20)})
    audio, other = (
        fs.call("read_media_file", path=here / n).message["result"]["content"][0] for n in ("a.MP3", "b.bin")
    )
    assert audio == {"type": "audio", "data": "AAE=", "mimeType": "audio/mpeg"}
    assert other["resource"]["blob"] == "AA=="
    assert "limits.media_bytes" in fs.call("read_media_file", path=here / "big.png").text


def test_listings_and_info(fs, here):
    plant(here, {"b.txt": "x" * 2048, "a/x": "", "c\n[DIR] fake": "", os.fsdecode(b"d\xff"): ""})
    assert fs.call("list_directory", path=here).text == "[DIR] a\n[FILE] b.txt\n[FILE] c\\n[DIR] fake\n[FILE] d\\udcff"
    lines = fs.call("list_directory_with_sizes", path=here, sortBy="size").text.splitlines()
    assert lines[0] == f"[FILE] {'b.txt':<30} {'2.00 KB':>10}"
    assert lines[-2:] == ["Total: 3 files, 1 directories", "Combined size: 2.00 KB"]
    (here / "b.txt").chmod(0o640)
    info = dict(line.split(": ") for line in fs.call("get_file_info", path=here / "b.txt").text.splitlines())
    assert list(info) == ["size", "created", "modified", "accessed", "isDirectory", "isFile", "permissions"]
    assert (info["size"], info["isFile"], info["permissions"]) == ("2048", "true", "640")
    assert info["created"][:10] == info["modified"][:10]


def test_tree_shape_depth_and_exclusions(fs, here):
    plant(here, {"a/b/c.py": "", "a/d.log": "", "e": ""})
    b = {"name": "b", "type": "directory", "children": [{"name": "c.py", "type": "file"}]}
    expected = [{"name": "a", "type": "directory", "children": [b]}, {"name": "e", "type": "file"}]
    result = fs.call("directory_tree", path=here, excludePatterns=["**/*.log"])
    assert (json.loads(result.text), result.notice) == (expected, "")
    top = json.loads(fs.call("directory_tree", path=here, depth=1).text)[0]
    assert top == {"name": "a", "type": "directory", "children": [], "truncated": True}


def test_a_huge_folder_does_not_crowd_out_the_rest_of_a_tree(fs, here):
    for package in range(500):
        (folder := here / f"node_modules/package{package}").mkdir(parents=True)
        for file in range(100):
            os.mknod(folder / f"file{file}.js")
    plant(here, {"src/a/b/c/d/main.py": "", "zebra": ""})
    result = fs.call("directory_tree", path=here)
    assert [node["name"] for node in json.loads(result.text)] == ["node_modules", "src", "zebra"]
    assert len(result.text) <= 60_000 and "main.py" in result.text and "node_modules" in result.notice
    result = fs.call("directory_tree", path=here / "node_modules")
    assert len(result.text) <= 60_000 and "package" in result.notice
    result = fs.call("search_files", path=here / "node_modules", pattern="**/*.js")
    assert len(result.text) <= 60_000 and result.notice.startswith("Cut")


def test_a_wide_folder_is_cut_and_stays_valid(fs, here):
    plant(here, {f"{n:0>100}": "" for n in range(700)})
    tree, listing = fs.call("directory_tree", path=here), fs.call("list_directory", path=here)
    assert f"{len(json.loads(tree.text))} of 700" in tree.notice
    assert f"{len(listing.text.splitlines())} of 700" in listing.notice


@pytest.mark.parametrize(
    ("pattern", "exclude", "expected"),
    [
        ("*.py", [], ["a.py"]),
        ("**/*.py", [], [".dot/c.py", "a.py", "sub/b.py"]),
        ("**/*.{py,txt}", ["sub", ".*"], ["a.py"]),
        ("./sub/*", [], ["sub/b.py", "sub/d.txt"]),
        ("*.rs", [], []),
    ],
)
def test_search_files(fs, here, pattern, exclude, expected):
    plant(here, dict.fromkeys(["a.py", "sub/b.py", ".dot/c.py", "sub/d.txt"], ""))
    text = fs.call("search_files", path=here, pattern=pattern, excludePatterns=exclude).text
    assert text == ("\n".join(f"{here}/{name}" for name in expected) or "No matches found")


def test_costly_or_broken_patterns_are_refused(fs, here):
    assert "Simplify" in fs.call("search_files", path=here, pattern="*a" * 20).text
    assert "alternatives" in fs.call("search_files", path=here, pattern="{a,b}" * 30).text
    assert "Bad pattern" in fs.call("search_text", path=here, pattern="(?=a)").text


def test_search_text_skips_what_git_ignores_and_binaries(fs, here):
    names = ["a.py", "build/b.py", "sub/c.log", "sub/keep.log", "sub/d.py", "local.txt", "z/c.log", "z/keep.log"]
    git(plant(here, {**dict.fromkeys(names, "x\r\nNeedle\r\n"), "bin": b"\0Needle"}), "init")
    plant(
        here, {".gitignore": "\ufeffbuild/\r\n*.log\r\n", "sub/.gitignore": "!keep.log", ".git/info/exclude": "local*"}
    )

    def found(path=here, **options):
        return fs.call("search_text", path=path, pattern="^needle$", ignoreCase=True, **options).text.splitlines()

    assert found() == [f"{here}/{name}:2:Needle" for name in ("a.py", "sub/d.py", "sub/keep.log")]
    assert found(here / "sub", glob="*.log") == [f"{here}/sub/keep.log:2:Needle"]
    assert found(here / "build") == found(here / "build/b.py") == [f"{here}/build/b.py:2:Needle"]


@given(
    lines=st.lists(st.sampled_from(["hit", "a hit", "", "miss", "no"]), max_size=25),
    context=st.integers(0, 3),
    block=st.sampled_from([8, 20, 1000]),
    pattern=st.sampled_from(["hit", "^$", "s$"]),
)
def test_search_agrees_with_grep_across_blocks(tmp_path_factory, lines, context, block, pattern):
    (path := tmp_path_factory.getbasetemp() / "grep").write_text("".join(f"{line}\n" for line in lines))
    options = [f"-C{context}"] if context else []
    expected = subprocess.run(["grep", "-Hn", *options, pattern, path], capture_output=True, text=True).stdout
    with open(path) as file, pytest.MonkeyPatch.context() as patch:
        patch.setattr(grep, "BLOCK", block)
        finder = grep.Finder(SearchText(path="x", pattern=pattern))
        ours = list(grep.matches(file.fileno(), str(path), finder, context))
    assert ours == expected.splitlines() + ["--"] * bool(context and expected)


@pytest.mark.parametrize("pattern", ["hit", "t$", "^$", r"t\b", r"t\Cn", r"t\s", r"\r", r"\Ah", r"t\z", r"!\B"])
def test_search_finds_the_same_lines_with_either_line_ending(fs, here, pattern):
    text = "hit\nno!\n\nlast\n"
    (here / "file").write_bytes(text.encode())
    with_lf = fs.call("search_text", path=here / "file", pattern=pattern)
    (here / "file").write_bytes(text.replace("\n", "\r\n").encode())
    with_crlf = fs.call("search_text", path=here / "file", pattern=pattern)
    assert not with_lf.failed and with_crlf.text == with_lf.text


@pytest.mark.parametrize("name", ["with space", "café", "中文", "[x]", "-rf"])
def test_odd_names_work_in_every_tool(fs, here, name):
    folder = here / name
    file = folder / name
    for tool, arguments, expected in [
        ("create_directory", {"path": folder}, "Successfully"),
        ("write_file", {"path": file, "content": "one"}, "Successfully"),
        ("edit_file", {"path": file, "edits": [{"oldText": "one", "newText": "two"}]}, "+two"),
        ("read_multiple_files", {"paths": [file]}, "two"),
        ("get_file_info", {"path": file}, "size: 3"),
        *((tool, {"path": folder}, name) for tool in ("list_directory", "list_directory_with_sizes", "directory_tree")),
        ("search_files", {"path": folder, "pattern": "*"}, str(file)),
        ("search_text", {"path": folder, "pattern": "two"}, f"{file}:1:two"),
        ("copy_file", {"source": file, "destination": f"{file}2"}, "Successfully"),
        ("move_file", {"source": f"{file}2", "destination": f"{file}3"}, "Successfully"),
        ("delete_file", {"path": file}, "Successfully"),
    ]:
        assert expected in fs.call(tool, **arguments).text
    assert os.listdir(folder) == [f"{name}3"]
