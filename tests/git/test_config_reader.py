"""guards/git_config.py, and that nothing else reads git's configuration."""

import ast
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from stockade.guards import git_config

ROOT = Path(__file__).parents[2]
READER = ROOT / "servers/stockade/guards/git_config.py"
GIT = shutil.which("git")

OPTION_OF_GIT_CONFIG = re.compile(r"--(get(-all|-regexp|-urlmatch)?|(no-)?includes|show-(origin|scope)|blob(=.*)?)")
# Sources in which the word is in a list of file names.
NAMES_THE_FILE = {'("hooks", "config", "config.worktree")'}


def own_readings(source):
    """Where the source runs `git config`, or makes a dictionary or a boolean of settings."""
    for node in ast.walk(ast.parse(source)):
        text = ast.unparse(node).replace("'", '"') if isinstance(node, (ast.Call, ast.Attribute, ast.Tuple)) else ""
        parts = node.args if isinstance(node, ast.Call) else getattr(node, "elts", [])
        words = [part.value for part in parts if isinstance(part, ast.Constant) and isinstance(part.value, str)]
        is_path = isinstance(node, ast.Call) and ast.unparse(node.func).endswith("join")
        if (
            ("config" in words and not is_path and text not in NAMES_THE_FILE)
            or any(map(OPTION_OF_GIT_CONFIG.fullmatch, words))
            or {"false", "no", "off", "0"} <= set(words)
            or re.fullmatch(r"dict\([\w.]*settings\)", text)
        ):
            yield node.lineno


def test_no_other_source_reads_the_configuration():
    paths = [path for folder in ("servers", "policy", "sandbox") for path in (ROOT / folder).rglob("*.py")]
    # The database server has no git, and a list of its own for the false values of a URL's option.
    paths = [path for path in paths if {"attacks", "postgres"}.isdisjoint(path.relative_to(ROOT).parts)]
    assert {path for path in paths if any(own_readings(path.read_text()))} == {READER}


@pytest.mark.parametrize(
    "source",
    [
        'repo.run("config", key)',
        'argv = [git, "config", "-l"]',
        'argv += ["--get-regexp", key]',
        'dict(repo.config.settings).get("merge.ff")',
        'value in ("", "false", "no", "off", "0")',
    ],
)
def test_another_reader_would_be_noticed(source):
    assert any(own_readings(source))


def test_the_reader_loads_nothing_of_the_git_server():
    code = "import sys, stockade.guards.git_config; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not [name for name in loaded if name.startswith("stockade.git")]


def test_values_mean_what_they_mean_to_git():
    text = b"""[Core]\n bare\n sparseCheckout = true\n sparseCheckout = Off\n editor =\n[remote]\n url = none
        [remote "A.b"]\n url = "one\\ntwo"\n[remote "c"]\n fetch = x\n fetch = y\n"""
    settings, valid = git_config.read_text(GIT, text)
    assert valid and not git_config.read_text(GIT, b"[core")[1]
    assert git_config.boolean(settings, "core.bare") and git_config.boolean(settings, "core.unset", default=True)
    assert not git_config.boolean(settings, "core.sparsecheckout", default=True)
    assert git_config.get(settings, "core.editor", "vi") == "" and git_config.find(settings, "core.unset") is None
    assert git_config.get(settings, "remote.c.fetch") == "y"
    assert git_config.get_all(settings, "remote.c.fetch") == ["x", "y"]
    assert git_config.subsections(settings, "remote") == ["A.b", "c"]
    assert git_config.by_subsection(settings, "remote", "url") == [("A.b", "one\ntwo")]
