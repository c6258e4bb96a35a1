"""Ignored and dependency folders do not flood a reply, are named in its notice, and are searched when asked for."""

import json
import re

import pytest

from support import plant

LIBRARY = ".venv/lib/site-packages/pkg"


@pytest.fixture
def project(here):
    files = {f"{LIBRARY}/m{n}.py": "needle" for n in range(60)}
    files |= dict.fromkeys(["src/a.py", "zebra.py", "build/b.py", "debug.log", "logs/1.log", "env/lib/c.py"], "needle")
    files |= dict.fromkeys(["node_modules/p/build/i.js", "node_modules/p/node_modules/q/i.js"], "needle")
    return plant(here, files | {".gitignore": "build/\n*.log\n", ".venv/.gitignore": "*", "env/.gitignore": "*"})


def names(result, folder):
    return [line.removeprefix(f"{folder}/").partition(":")[0] for line in result.text.splitlines()]


def test_search_files_gives_the_project_and_names_the_rest(fs, project):
    result = fs.call("search_files", path=project, pattern="**/*.py")
    assert names(result, project) == ["src/a.py", "zebra.py"]
    folders = re.search(r"folders: (.*)\. To search one", result.notice)[1].split(", ")
    assert folders == [f"{project}/{name}" for name in (".venv", "build", "env/lib")]
    found = [fs.call("search_files", path=folder, pattern="**/*.py") for folder in folders]
    assert [(len(each.text.splitlines()), each.notice) for each in found] == [(60, ""), (1, ""), (1, "")]


def test_a_few_matches_in_ignored_folders_come_last(fs, project):
    result = fs.call("search_files", path=project, pattern="**/{a,b,m1,zebra}.py")
    assert (names(result, project), result.notice) == (["src/a.py", "zebra.py", f"{LIBRARY}/m1.py", "build/b.py"], "")
    result = fs.call("search_files", path=project, pattern="**/m*.py")
    assert len(result.text.splitlines()) == 20 and ".venv" in result.notice


@pytest.mark.parametrize("pattern", [".venv/**/*.py", "**/.venv/**/m*.py", "{.venv,none}/**/*.py", ".ve*/**/*.py"])
def test_a_pattern_that_names_a_folder_searches_it(fs, project, pattern):
    assert len(fs.call("search_files", path=project, pattern=pattern).text.splitlines()) == 60
    assert len(fs.call("search_text", path=project, pattern="needle", glob=pattern).text.splitlines()) == 60


@pytest.mark.parametrize(
    ("path", "glob", "count"),
    [
        (".venv", None, 60),
        (LIBRARY, "*.py", 60),
        ("node_modules", None, 2),
        ("node_modules/p", None, 2),
        ("env", None, 1),
        ("logs", None, 1),
        (".", "node_modules", 2),
        (".", "env/**", 1),
        (".", "debug.log", 1),
    ],
)
def test_search_text_searches_what_is_named(fs, project, path, glob, count):
    assert fs.call("search_text", path=project / path, pattern="needle", glob=glob).text.count(":1:needle") == count


def test_search_text_says_what_it_skipped_and_how_to_get_it(fs, project):
    result = fs.call("search_text", path=project, pattern="needle")
    assert names(result, project) == ["src/a.py", "zebra.py"]
    assert all(f"{project}/{name}" in result.notice for name in (".venv", "build", "debug.log", "node_modules"))
    assert "includeIgnored" in result.notice
    result = fs.call("search_text", path=project, pattern="needle", includeIgnored=True)
    found = names(result, project)
    assert found[:2] == ["src/a.py", "zebra.py"] and len(found) == len(set(found)) == 68 and not result.notice
    assert not fs.call("search_text", path=project, pattern="needle", glob="src/**").notice


def test_a_tree_shows_the_project_whole_and_little_else(fs, project):
    result = fs.call("directory_tree", path=project)
    assert "a.py" in result.text and "m1.py" not in result.text and json.loads(result.text)
    assert f"folders: {project}/.venv. Call directory_tree" in result.notice
    result = fs.call("directory_tree", path=project / ".venv")
    assert result.text.count(".py") == 60 and not result.notice


def test_a_repository_that_ignores_all_but_a_few_keeps_its_rules(fs, here):
    plant(here, {".git/HEAD": "", ".gitignore": "/*\n!/src", "src/a": "needle", "out/a": "needle"})
    assert names(fs.call("search_text", path=here, pattern="needle"), here) == ["src/a"]


def test_a_hidden_folder_is_not_named_as_skipped(fs, here):
    plant(here, {".gitignore": ".env\n.aws/\nout/", ".env": "x", ".aws/key": "x", "out/a": "x", "out/.env": "x"})
    assert f"paths: {here}/out. " in fs.call("search_text", path=here, pattern="x").notice
    assert fs.call("search_text", path=here, pattern="x", includeIgnored=True).blocks == [f"{here}/out/a:1:x"]
