"""What runs outside a sandbox: each server loads only its own code, and the reading order names all of it."""

import re
from functools import cache

import pytest

import trusted
from stockade.attacks.listener import Listener
from trusted import CHECKOUT, file_of, ours

# The code that only some servers or policies need, as modules and packages.
PARTS = {
    "filesystem": ("stockade.filesystem",),
    "git": ("stockade.git",),
    "postgres": ("stockade.postgres",),
    "command": ("stockade.command",),
    "wrapped": ("stockade.wrapped",),
    "libpq": ("psycopg",),
    "relay": ("stockade_sandbox.relay", "stockade_sandbox.outer_proxy", "stockade_sandbox.proxy_request"),
    "h11": ("h11",),
    "http": ("stockade.protocol.http",),
    "replicas": ("stockade.monitor.replicas",),
    "code mode": ("stockade.meta_tools.code",),
    "ceiling": ("stockade_policy.ceiling.reading",),
}
ALL_ON = {"filesystem", "git", "postgres", "command", "wrapped", "libpq", "relay", "code mode"}
EXPECTED = {
    "filesystem": {"filesystem"},
    "git": {"git", "relay"},
    "postgres": {"postgres", "libpq", "relay"},
    "command": {"command", "relay"},
    "serve, files and git": {"filesystem", "git", "relay"},
    "serve, all on": ALL_ON,
    "serve --http, all on": ALL_ON | {"http", "h11"},
}
TOOLS = {"filesystem": "write_file", "git": "git_add", "command": "run_command"}


def parts_among(modules):
    return {part for part, names in PARTS.items() if not modules.isdisjoint(names)}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    with Listener() as database:
        yield trusted.Project(tmp_path_factory.mktemp("trusted"), database.port)


@cache
def reachable():
    return trusted.reachable()


@pytest.mark.parametrize("command", EXPECTED)
def test_a_server_loads_its_own_parts_at_its_start_and_no_others(project, command):
    loaded = project.load(project.commands()[command])
    for server in EXPECTED[command] & TOOLS.keys():
        assert not loaded.results[TOOLS[server]].failed, loaded.results[TOOLS[server]].text
    assert parts_among(loaded.after_calls) == EXPECTED[command]
    assert ours(loaded.after_calls) == ours(loaded.at_start)
    assert ours(loaded.after_calls) <= reachable()  # so the reading order is checked against these too


def test_a_policy_can_name_the_tools_of_a_server_that_is_not_loaded(project):
    policy = project.policy("filesystem", "git", "postgres", "command", tools={"deny": ["git_push", "execute"]})
    assert parts_among(project.load(["filesystem", *policy]).after_calls) == {"filesystem"}


def test_the_replicas_code_is_loaded_where_a_policy_has_replicas(project):
    policy = project.policy("filesystem", http={"state": project.url})
    expected = {"filesystem", "replicas", "libpq", "postgres"}  # the last for its checks of a URL
    assert parts_among(project.load(["filesystem", *policy]).at_start) == expected


def test_late_imports_and_tables_are_followed():
    assert {name for names in PARTS.values() for name in ours(names)} <= reachable()
    assert "stockade.monitor.audit.otel" in reachable()
    assert not [module for module in reachable() if "worker" in module.split(".")]


def reading_order():
    """The paths in the table of what runs outside a sandbox, and in that of the guards inside."""
    page = (CHECKOUT / "docs/architecture.md").read_text()
    outside, inside = page.split("\n## Reading order\n")[1].split("\n## ")[0].split("\n### Inside")
    return paths_in(outside), paths_in(inside)


def paths_in(table):
    cells = re.findall(r"(?m)^\| \d+ \|(.*?)\|", table)
    return [path_of(entry) for cell in cells for entry in re.findall(r"`(.*?)`", cell)]


def path_of(entry):
    package = entry.partition("/")[0]
    if package in trusted.PACKAGES:
        return CHECKOUT / trusted.PACKAGES[package] / entry
    return CHECKOUT / "servers/stockade" / entry


def not_covered(modules, paths):
    """A folder covers the files directly in it. A package with only a docstring has nothing to read."""
    files = (file_of(module) for module in modules)
    with_code = (file for file in files if not re.fullmatch(r'"""[^"]*"""\n', file.read_text()))
    return sorted(file for file in with_code if file not in paths and file.parent not in paths)


def test_the_reading_order_has_all_that_runs_outside_a_sandbox():
    outside, _ = reading_order()
    assert not_covered(reachable(), outside) == []
    outside.remove(path_of("git/remotes/"))
    assert path_of("git/remotes/access.py") in not_covered(reachable(), outside)


def test_the_reading_order_names_only_what_exists_and_on_the_right_side():
    outside, inside = reading_order()
    assert inside and [path for path in (*outside, *inside) if not path.exists()] == []
    files = set(map(file_of, reachable()))
    unsandboxed = files | {file.parent for file in files}
    assert [path for path in outside if path not in unsandboxed] == []
    assert [path for path in inside if path in files] == []
