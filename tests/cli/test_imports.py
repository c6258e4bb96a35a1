"""A command imports only what it needs, which is most of the time that it takes."""

import os
import subprocess
import sys

import pytest

from compatibility import surface
from stockade.cli import loading
from stockade.cli.main import main
from stockade.command import plan as command
from stockade.filesystem import plan as filesystem
from stockade.guards import watcher
from stockade.history import recovery
from stockade.programs import in_place
from support import descendants, is_fork_server, write_policy

LISTING_MODULES = """
import atexit, sys
from stockade.cli.main import main
atexit.register(lambda: print("modules:", *sys.modules, file=sys.stderr))
main(prog_name="stockade")
"""
ONLY_THE_DECLARATIONS = {
    "stockade",
    "stockade.cli",
    "stockade.cli.main",
    "stockade.cli.loading",
    "stockade.cli.times",
    "stockade.collector",
}


def run(*arguments, **variables):
    """What the command printed, and the modules that it had at its end."""
    argv = [sys.executable, "-I", "-c", LISTING_MODULES, *map(str, arguments)]
    done = subprocess.run(argv, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout, set(done.stderr.partition("modules:")[2].split())


def ours(modules):
    return {name for name in modules if name.startswith("stockade")}


@pytest.fixture
def policy(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "policy.yaml").write_text("{version: 1, files: {write: [project]}, filesystem: {}}")
    return tmp_path / "policy.yaml"


def test_help_lists_every_command_and_imports_none():
    text, modules = run("--help")
    names = {name.split()[1] for name in surface.commands(main) if " " in name}
    assert {line.split()[0] for line in text.partition("Commands:\n")[2].splitlines()} == names
    assert ours(modules) == ONLY_THE_DECLARATIONS


def test_the_help_of_a_command_does_not_import_it():
    text, modules = run("policy", "check", "--help")
    assert "--ceiling" in text
    assert ours(modules) == ONLY_THE_DECLARATIONS


def test_shell_completion_imports_no_command():
    text, modules = run(_STOCKADE_COMPLETE="bash_complete", COMP_WORDS="stockade undo --s", COMP_CWORD="2")
    assert text == "plain,--since\n"
    assert ours(modules) == ONLY_THE_DECLARATIONS


def test_changes_imports_no_server(policy):
    text, modules = run("changes", "--policy", policy)
    assert "No changes are recorded" in text
    assert modules.isdisjoint({"anyio", "mcp", "psycopg", "stockade.monitor.gate", "stockade.postgres.plan"})


def test_the_workers_that_are_imported_ahead_are_those_that_are_started():
    assert loading.WATCHER == watcher.WORKER
    assert loading.HISTORY_WORKER == recovery.WORKER
    assert loading.FILE_WORKER == filesystem.WORKER
    assert loading.PROGRAM_WORKER == in_place.WORKER
    assert loading.COMMAND_WORKER == command.WORKER


@pytest.mark.parametrize("sandbox", [True, False])
def test_a_fork_server_that_was_started_ahead_stays_only_if_it_is_used(start, tmp_path, sandbox):
    (tmp_path / "project").mkdir()
    session = start("filesystem", "--policy", write_policy(tmp_path, files={"write": ["project"]}, sandbox=sandbox))
    assert not session.call("list_directory", path=".").failed
    assert any(map(is_fork_server, descendants(session.process.pid))) == sandbox
