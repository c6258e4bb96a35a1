"""`policy init`: first what it writes for a project, and then a day's work under that policy with real toolchains."""

import base64
import hashlib
import io
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tarfile
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import yaml
from msgspec.structs import replace

from harness import USER_ENV, WORK, install_once
from repos import Repo
from stockade.registry import installation
from stockade.setup.init.policy import draft
from stockade.setup.init.rules import rule_for
from stockade_policy import commands
from stockade_policy.files import decide_path
from stockade_policy.loading.load import load
from stockade_policy.risks import risks
from support import CHECKOUT, as_ordinary_user, git, plant, stockade, tree_of

SYSTEM = "/usr/local/bin:/usr/bin:/bin"
SECRET = "hunter2"
SETTINGS = re.compile(r"(XDG|UV|PIP|POETRY|NPM|PNPM|YARN|CARGO|RUSTUP|PYENV|NVM|ASDF|MISE|JAVA|GRADLE)_.*|GO.*", re.I)


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A person with secrets where each ecosystem keeps them."""
    for name in list(filter(SETTINGS.fullmatch, os.environ)):
        monkeypatch.delenv(name)
    folder = tmp_path / "home"
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.setenv("PATH", f"{folder}/.local/bin:{SYSTEM}")
    names = (".ssh/key", "Documents/diary", ".cargo/credentials.toml", ".gradle/gradle.properties", ".local/share/key")
    files = dict.fromkeys(names, SECRET) | {".m2/settings.xml": f"<settings><password>{SECRET}</password></settings>"}
    return plant(folder, files | {".npmrc": f"//example.com/:_authToken={SECRET}\n"})


def programs_at(folder, *names, text="#!/bin/sh\n"):
    for name in names:
        (plant(folder, {name: text}) / name).chmod(0o755)
    return folder


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)


def search_first(monkeypatch, *folders):
    monkeypatch.setenv("PATH", ":".join([*map(str, folders), os.environ["PATH"]]))


class Drafted:
    def __init__(self, project, network=False):
        path = project / ".stockade/policy.yaml"
        self.text, notes = draft(project, path, network=network)
        self.notes = "\n".join(notes)
        plant(project, {".stockade/policy.yaml": self.text})
        self.policy = load(str(path), installation())
        command = self.policy.document.command
        self.programs = command.programs if command else {}

    def shows(self, path):
        granted = [each for rule in self.programs.values() for each in (*rule.read, *rule.path, *rule.stores)]
        return any(path.resolve().is_relative_to(os.path.realpath(each)) for each in granted if each[0] == "/")


# What it writes


@pytest.fixture(autouse=True)
def addresses(monkeypatch):
    """Names lead nowhere, unless a test says so."""
    known = {}

    def answers(host, *_):
        return [(0, 0, 0, "", (address, 0)) for address in known.get(host, ())]

    monkeypatch.setattr(socket, "getaddrinfo", answers)
    return known


PROJECTS = {
    "uv": ({"pyproject.toml": '[dependency-groups]\ndev = ["Ruff>=1"]', "uv.lock": ""}, "uv add", "pypi.org"),
    "poetry": ({"pyproject.toml": "[tool.poetry.group.dev.dependencies]\nmypy = '*'"}, "poetry add", "pypi.org"),
    "python3": ({"requirements.txt": "pytest==8\n"}, "pip", "pypi.org"),
    "npm": ({"package.json": "{}"}, "npm ci", "registry.npmjs.org"),
    "pnpm": ({"package.json": '{"packageManager": "pnpm@10"}', "yarn.lock": ""}, "pnpm add", "registry.npmjs.org"),
    "yarn": ({"package.json": "{}", "yarn.lock": ""}, "yarn add", "registry.yarnpkg.com"),
    "cargo": ({"Cargo.toml": ""}, "cargo fetch", "index.crates.io"),
    "go": ({"go.mod": ""}, "go get", "proxy.golang.org"),
    "mvn": ({"pom.xml": "<project/>"}, "mvn", "repo.maven.apache.org"),
    "gradle": ({"build.gradle.kts": ""}, "gradle", "plugins.gradle.org"),
    "make": ({"Makefile": "deps:\n\tgo mod download\n", "go.mod": ""}, "make deps", "proxy.golang.org"),
}


@pytest.mark.parametrize("program", PROJECTS)
def test_each_ecosystem_gets_its_commands_and_no_credential(home, program):
    files, install, registry = PROJECTS[program]
    secrets = [path for path in home.rglob("*") if path.is_file()]
    programs_at(home / ".local/bin", *PROJECTS)
    project = plant(home / "shop", files)

    offline = Drafted(project)
    assert offline.programs[program].arguments == "any" and len(offline.text.splitlines()) < 80
    assert [*offline.policy.warnings, *risks(offline.policy)] == []
    assert list(filter(offline.shows, secrets)) == [] and SECRET not in offline.text

    online = Drafted(project, network=True)
    assert registry in online.programs[install].network and any(
        "can send data" in each for each in risks(online.policy)
    )
    assert program == install or not online.programs[program].network
    uncommented = re.sub(r"(?m)^( +)# (?=network:|\w+: )", r"\1", offline.text)
    assert yaml.safe_load(uncommented) == yaml.safe_load(online.text)


def test_a_declared_tool_is_allowed_before_it_is_installed_and_only_installs_write_the_environment(home):
    programs_at(home / ".local/bin", "uv")
    text = (
        '\ufeff[build-system]\r\nrequires = ["setuptools_scm"]\r\n[dependency-groups]\r\nt = ["pytest"]\r\n[tool.mypy]'
    )
    project = plant(home / "shop", {"pyproject.toml": text, "uv.lock": ""})
    drafted = Drafted(project)
    assert drafted.programs["pytest"].path[0] == drafted.programs["mypy"].path[0] == ".venv/bin"
    assert "black" not in drafted.programs and drafted.programs["uv"].git == "filtered"
    assert decide_path(drafted.policy.files, str(project / ".venv/bin/pytest"), "write").denied
    assert drafted.programs["uv sync"].unprotect and not drafted.programs["pytest"].unprotect


def test_a_missing_package_manager_is_named(home):
    drafted = Drafted(plant(home / "shop", {"pyproject.toml": "", "poetry.lock": ""}))
    assert "`poetry` is not on your PATH" in drafted.notes and "poetry add" not in drafted.programs


def test_a_dev_server_in_a_workspace_gets_its_port_and_is_staged(home):
    programs_at(home / ".local/bin", "pnpm")
    files = {
        "package.json": '{"scripts": {"dev": "pnpm -r dev"}}',
        "pnpm-workspace.yaml": "packages: [apps/*]",
        "apps/web/package.json": '{"scripts": {"dev": "vite"}, "devDependencies": {"typescript": "5"}}',
        "apps/docs/package.json": '{"scripts": {"dev": "next dev -p 3100"}}',
        "examples/package.json": '{"scripts": {"dev": "astro dev"}}',
        "node_modules/.pnpm/lock.yaml": "",
    }
    programs = Drafted(plant(home / "shop", files)).programs
    assert programs["pnpm dev"].ports == (3100, 5173) and "tsc" in programs
    assert {rule.write for rule in programs.values()} == {"staged"}


@pytest.mark.parametrize(
    ("scripts", "config", "ports"),
    [
        ({"dev": "vite", "serve": "vite preview"}, "", {"npm run dev": (5173,)}),
        ({"dev": "vite"}, "export default {server: {host: true, port: 8080}}", {"npm run dev": (8080,)}),
        ({"dev": "next dev --turbopack", "start": "next start"}, "", {"npm run dev": (3000,)}),
        ({"start": "react-scripts start"}, "", {"npm run start": (3000,), "npm start": (3000,)}),
    ],
)
def test_a_script_that_serves_gets_its_port(home, scripts, config, ports):
    files = {"package.json": json.dumps({"scripts": scripts}), "vite.config.ts": config}
    programs = Drafted(plant(home / "shop", files)).programs
    assert {key: rule.ports for key, rule in programs.items() if rule.ports} == ports
    assert {rule.write for rule in programs.values()} == {"staged"}


@pytest.mark.parametrize(
    ("sign", "runner", "script"),
    [
        ("requirements.txt", "python3", "manage.py"),
        ("uv.lock", "uv run", "manage.py"),
        ("poetry.lock", "poetry run python", "site/manage.py"),
        ("README", "python3", "manage.py"),
    ],
)
def test_djangos_commands_all_get_the_sandbox_of_its_server(home, sign, runner, script):
    programs_at(home / ".local/bin", "uv", "poetry", "python")
    programs = Drafted(plant(home / "shop", {sign: "", script: "import django"})).programs
    server = programs[commands.find(programs, f"{runner} {script} runserver 8000".split())]
    assert (server.write, server.ports, server.shared) == ("staged", (8000,), ())
    for words in (f"{runner} {script} migrate", "python manage.py makemigrations shop"):
        rule = programs[commands.find(programs, words.split())]
        assert not rule.ports and replace(rule, ports=server.ports, timeout=server.timeout) == server


@pytest.mark.parametrize(
    ("root", "versions", "pins", "chosen"),
    [
        (".pyenv", "versions/{}", {".pyenv/version": "3.9.1"}, "3.9.1"),
        (".pyenv", "versions/{}", {".pyenv/version": "3.9.1", "shop/.python-version": "3.12\r\n"}, "3.12.10"),
        (".pyenv", "versions/{}", {".pyenv/version": "3.9.1", "shop/.python-version": "../../Documents"}, "3.9.1"),
        (".asdf", "installs/python/{}", {".tool-versions": "nodejs 22\npython 3.12.2 # old"}, "3.12.2"),
        (".local/share/mise", "installs/python/{}", {"shop/mise.toml": 'tools.python = "3.9"'}, "3.9.1"),
        (".local/share/mise", "installs/python/{}", {".config/mise/config.toml": 'tools.python = "latest"'}, "3.12.10"),
    ],
)
def test_a_shim_stands_for_the_chosen_version(home, monkeypatch, root, versions, pins, chosen):
    for version in ("3.9.1", "3.12.2", "3.12.10"):
        programs_at(home / root / versions.format(version), "bin/python3")
    programs_at(home / "Documents", "bin/python3")
    search_first(monkeypatch, programs_at(home / root / "shims", "python3"))
    plant(home, pins | {"shop/README": ""})
    rule = rule_for("python3", home / "shop")
    top = f"~/{root}/{versions.format(chosen)}"
    assert (rule["path"], rule["read"]) == ([f"{top}/bin"], [top])


def test_toolchains_under_the_home_are_found_without_their_settings(home, monkeypatch):
    node = programs_at(home / ".nvm/versions/node/v22.1.0", "bin/node", "include/node/node.h")
    programs_at(node, "lib/node_modules/corepack/dist/pnpm.js", text="#!/usr/bin/env node\n")
    link(node / "bin/pnpm", "../lib/node_modules/corepack/dist/pnpm.js")
    java = programs_at(home / ".sdkman/candidates/java/21", "bin/java", "release")
    maven = programs_at(home / ".sdkman/candidates/maven/3", "bin/mvn", "bin/m2.conf", "lib/a.jar", "conf/settings.xml")
    link(java.parent / "current", java)
    plant(home, {".cache/node/corepack/v1/pnpm": "", ".rustup/settings.toml": "", ".cargo/config.toml": "token = 'x'"})
    plant(node, {"etc/npmrc": SECRET})
    cargo = programs_at(home / ".cargo/bin", "cargo")
    search_first(monkeypatch, node / "bin", java.parent / "current/bin", maven / "bin", cargo)

    drafted = Drafted(plant(home / "shop", dict.fromkeys(("pnpm-lock.yaml", "pom.xml", "Cargo.toml"), "")))
    needed = [
        node / "lib/node_modules",
        java / "release",
        maven / "lib",
        home / ".rustup",
        home / ".cache/node/corepack",
    ]
    assert all(map(drafted.shows, needed)) and drafted.programs["mvn"].env["JAVA_HOME"] == str(java)
    assert not any(map(drafted.shows, [node / "etc/npmrc", maven / "conf/settings.xml", home / ".cargo/config.toml"]))
    assert "config.toml may hold a credential" in drafted.notes


def test_a_rule_for_any_program(home):
    programs_at(home / ".local/bin", "frob")
    project = programs_at(home / "shop", "node_modules/.bin/twiddle")
    assert rule_for("frob", project)["path"] == ["~/.local/bin/frob"]
    assert rule_for("twiddle", project)["path"] == ["~/shop/node_modules/.bin"]
    assert rule_for("absent", project) is None and rule_for("../bin/frob", project) is None


LURES = {
    "a link": lambda project, target: link(project / ".venv/bin/python", target),
    "a linked folder": lambda project, target: link(project / ".venv", target.parent.parent),
    "a #! line": lambda project, target: programs_at(project, ".venv/bin/pytest", text=f"#!{target}\n"),
    "a launcher": lambda project, target: programs_at(project, ".venv/bin/ruff", text=f"#!/bin/sh\nexec '{target}'"),
}


def python_at(top):
    return programs_at(top, "bin/python", "bin/python3", "lib/python3.12/os.py", "include/Python.h", "notes")


@pytest.mark.parametrize("lure", LURES)
def test_the_project_leads_to_the_persons_interpreter_and_to_nothing_else(home, lure):
    on_path = python_at(home / "python")
    link(on_path / "ssl", home / ".ssh")
    link(home / ".local/bin/python3", on_path / "bin/python3")
    managed = python_at(home / ".pyenv/versions/3.12.1")
    deploy = programs_at(home / ".local/bin", "deploy") / "deploy"
    lookalike = python_at(home / "Documents/work")
    for number, target in enumerate([on_path / "bin/python", managed / "bin/python", deploy, lookalike / "bin/python"]):
        project = plant(home / f"shop-{number}", {"pyproject.toml": ""})
        LURES[lure](project, target)
        drafted = Drafted(project)
        assert drafted.shows(target) == (number < 2)
        assert not any(map(drafted.shows, [on_path / "notes", home / ".ssh", lookalike / "lib"]))
    assert "no known toolchain" in drafted.notes


@pytest.mark.parametrize("line", ["#!/usr/bin/env {}", "#!/usr/bin/env -S {} -x", "#!{}"])
def test_a_bare_name_in_a_projects_script_leads_only_to_an_interpreter(home, line):
    folder = programs_at(home / ".local/bin", "deploy", "ruby")
    project = plant(home / "shop", {"pyproject.toml": ""})
    programs_at(project / ".venv/bin", "pytest", text=line.format("deploy"))
    programs_at(project / ".venv/bin", "ruff", text=line.format("ruby"))
    drafted = Drafted(project)
    assert drafted.shows(folder / "ruby") and not drafted.shows(folder / "deploy")
    assert "deploy, which is no known toolchain" in drafted.notes


def another_policy(home, start):
    plant(home, {".config/stockade/notes.yaml": "version: 1\nservers: {notes: {command: [n], write: [~/other]}}"})
    return home / "other"


def another_project(home, start):
    return plant(home / "other", {".stockade/policy.yaml": "version: 1\nfiles: {write: [.]}"})


def a_server_with_no_policy(home, start):
    folder = plant(home / "other", {"a": ""})
    assert not start("filesystem", folder).call("write_file", path=folder / "b", content="").failed
    return folder


WRITABLE = {
    "a lasting home": lambda home, start: home / ".cache/stockade/homes/a",
    "a kept store": lambda home, start: home / ".local/state/stockade/history/a/stores/b",
    "another policy": another_policy,
    "another project": another_project,
    "a server with no policy": a_server_with_no_policy,
}


@pytest.mark.parametrize("way", ["a link", "the path", "a link on the path", "a manager", "a variable"])
@pytest.mark.parametrize("place", WRITABLE)
def test_no_toolchain_is_trusted_where_the_model_could_have_written(home, start, monkeypatch, place, way):
    def is_granted(folder):
        top = python_at(folder / "versions/3")
        project = plant(home / f"shop-{folder.name}", {"pyproject.toml": ""})
        with monkeypatch.context() as patch:
            if way in ("a link", "a manager"):
                link(project / ".venv/bin/python", top / "bin/python")
            if way in ("a link", "the path"):
                search_first(patch, top / "bin")
            elif way == "a link on the path":
                link(home / f"bin-{folder.name}/python3", top / "bin/python3")
                search_first(patch, home / f"bin-{folder.name}")
            else:
                patch.setenv("PYENV_ROOT" if way == "a manager" else "PIP_CACHE_DIR", str(folder))
            return Drafted(project).shows(top / "include")

    assert not is_granted(WRITABLE[place](home, start))
    assert is_granted(home / "persons")


def test_the_project_chooses_only_among_the_persons_stores(home):
    programs_at(home / ".local/bin", "pnpm")
    plant(home, {".npmrc": f"store-dir={home}/disk"})
    for folder in ("disk/v10", ".pnpm-store/v3", "Documents", "Documents/v10", "disk/../Documents/v3"):
        plant(home / folder, {"files/00/a": ""})
        files = {"pnpm-lock.yaml": "", "node_modules/.modules.yaml": f"storeDir: {home / folder}"}
        assert Drafted(plant(home / "shop", files)).shows(home / folder) == ("Documents" not in folder)


@pytest.mark.parametrize("folder", [".", "bin", ".local/bin"])
def test_a_program_is_granted_without_its_folder_of_the_path(home, monkeypatch, folder):
    search_first(monkeypatch, programs_at(home / folder, "lint", "deploy", "node"))
    plant(home, {"include/node/node.h": "", ".local/include/node/node.h": ""})
    drafted = Drafted(plant(home / "shop", {"Makefile": "all:\n\tlint\n\tnode a.js\n\techo deploy"}))
    assert drafted.shows(home / folder / "lint") and drafted.shows(home / folder / "node")
    assert not drafted.shows(home / folder / "deploy") and f"run {home / folder / 'lint'}," in drafted.notes


@pytest.mark.parametrize(
    "files",
    [
        {"Makefile": "deploy: # deploy\n\t@echo deploy 'a; deploy' \"b | deploy\" > deploy\n\t-A=1 lint deploy"},
        {"Makefile": "NAME = deploy\nTOOL ?= lint\nQ = @\nall:\r\n\t$(Q)${TOOL} \\\n\tdeploy $(NAME)"},
        {"Makefile": "V := $(shell lint --version)\nall: ; command -v deploy"},
        {"Makefile": "L := $(shell which lint)\ndefine go\n\t$(L) $(1)\nendef\nall:\n\t$(call go,deploy)"},
        {"Makefile": 'all:\n\tfor a in deploy; do if ! test "$$(lint $$a)"; then exit 1; fi; done'},
        {"Makefile": "all:\n\tls | xargs -n 1 -I {} env A=deploy sh -ec 'cd deploy && lint {}'"},
        {"Makefile": "all:\n\tcat a.sh; bash b.sh", "a.sh": "deploy", "b.sh": '. "$D/c.sh"', "lib/c.sh": "lint"},
        {"Makefile": "all:\n\t./a.sh", "a.sh": "cat <<EOF\ndeploy\nEOF\ncase $1 in\n  deploy) lint;;\nesac # `deploy`"},
        {"Makefile": "all:\n\t./a.sh", "a.sh": "deploy() {\n  echo `lint` '$(deploy)'\n}\ndeploy"},
        {"package.json": '{"scripts": {"deploy": "cross-env A=1 lint", "a": "npm run deploy"}}'},
        {"package.json": '{"scripts": {"a": "concurrently \\"lint -w\\" \\"echo deploy\\""}}'},
        {"lefthook.yml": "pre-commit: {commands: {deploy: {run: lint deploy}}}"},
        {".pre-commit-config.yaml": "repos: [{hooks: [{id: deploy, name: deploy, entry: lint}]}]"},
        {".husky/pre-commit": "echo deploy", ".lintstagedrc": '{"deploy": ["lint --fix"]}'},
    ],
    ids=range(14),
)
def test_only_what_a_script_runs_is_granted(home, files):
    folder = programs_at(home / ".local/bin", "lint", "deploy")
    git(project := plant(home / "shop", files), "init")
    drafted = Drafted(project)
    rules = [*drafted.programs.values(), drafted.policy.document.git.hooks]
    assert {path for rule in rules for path in (*rule.path, *rule.read) if str(folder) in path} == {f"{folder}/lint"}


def test_a_makefile_whose_variables_multiply_is_read_in_bounded_space(home):
    programs_at(home / ".local/bin", "lint")
    text = f"A = {'$(A)' * 900}\nall:\n\tlint $(A)\n\t{'env ' * 900}\n\t{'$$(' * 900}\n\techo \"'"
    assert Drafted(plant(home / "shop", {"Makefile": text})).shows(home / ".local/bin/lint")


def test_configured_registries_are_named_without_credentials(home, monkeypatch):
    programs_at(home / ".local/bin", "uv", "go", "cargo")
    plant(
        home,
        {".npmrc": f"registry=https://me:{SECRET}@npm.acme.test/all/\n@a:registry=https://a.test:8443/?t={SECRET}"},
    )
    monkeypatch.setenv("GOPROXY", f"https://{SECRET}@go.acme.test,direct")
    monkeypatch.setenv("UV_EXTRA_INDEX_URL", f"https://dl.test/{SECRET * 3}/simple")
    files = {
        "pyproject.toml": '[[tool.uv.index]]\nurl = "https://py.acme.test/simple"\ndefault = true',
        ".cargo/config.toml": '[source.acme]\nregistry = "sparse+https://crates.acme.test/"',
    }
    drafted = Drafted(plant(home / "shop", {"package.json": "", "go.mod": "", "Cargo.toml": ""} | files), network=True)
    hosts = [host for key in ("uv add", "npm ci", "go get", "cargo add") for host in drafted.programs[key].network]
    assert hosts == ["py.acme.test", "dl.test", "npm.acme.test", "a.test:8443", "go.acme.test", "crates.acme.test"]
    assert drafted.programs["npm"].env["npm_config_registry"] == "https://npm.acme.test/all/"
    assert [drafted.programs[key].env["GOPROXY"] for key in ("go", "go get")] == ["off", "https://go.acme.test"]
    assert SECRET not in drafted.text + drafted.notes and "name the registry py.acme.test" in drafted.notes


def test_a_private_address_is_listed_only_for_the_persons_own_registry(home, addresses):
    addresses |= {"npm.acme.test": ["10.0.0.7", "127.0.0.1"], "a.test": ["10.0.0.8"]}
    plant(home, {".npmrc": "registry=https://npm.acme.test:8443"})
    project = plant(home / "shop", {"package.json": "{}", ".npmrc": "@a:registry=https://a.test"})
    network = Drafted(project, network=True).programs["npm ci"].network
    assert network == ("npm.acme.test:8443", "a.test", "10.0.0.7:8443")


def test_the_text_of_a_project_stays_in_its_value(home):
    names = [
        "a\nsandbox: false\n#.p12",
        "b], read: [~].p12",
        "${HOME}.p12",
        "c\u2028😀 *.p12",
        os.fsdecode(b"\xff.p12"),
    ]
    npmrc = "_authToken=x\nregistry=https://a.test/${HOME}]#\n@a}:registry=https://b.test\n@b:registry=https://c],d"
    project = plant(home / 'a: "b" #${c}', dict.fromkeys(names, "") | {"package.json": "{}", ".npmrc": npmrc})
    drafted = Drafted(project, network=True)
    assert drafted.policy.document.sandbox and [grant.path for grant in drafted.policy.files.grants] == [str(project)]
    assert all(decide_path(drafted.policy.files, str(project / name), "read").denied for name in names)
    assert drafted.programs["npm"].env["npm_config_registry"] == "https://a.test/${HOME}]"
    assert drafted.programs["npm ci"].network == ("a.test", "b.test")


@pytest.mark.parametrize(
    ("text", "is_named"),
    [
        ("[1, null]", False),
        ('{"scripts": ["a"], "workspaces": {"packages": [7, "["]}, "packageManager": {}, "dependencies": 1}', False),
        ('{"scripts": {"dev": "vite --port 99999", "a": "\\u0000 \\ud800 ../../.ssh/key"}}', False),
        ('{"scripts": ', True),
        ("[" * 100_000, True),
        ("{}".encode("utf-16"), True),
    ],
    ids=range(6),
)
def test_a_manifest_of_the_wrong_shape(home, text, is_named):
    drafted = Drafted(plant(home / "shop", {"package.json": text}))
    assert "npm" in drafted.programs and "npm run dev" not in drafted.programs
    assert ("package.json is malformed" in drafted.notes) == is_named


def test_a_manifest_that_is_a_pipe_or_leads_out_is_not_read(home):
    plant(home, {"Documents/settings": "registry=https://private.test"})
    link(home / "shop/.npmrc", home / "Documents/settings")
    os.mkfifo(home / "shop/package.json")
    drafted = Drafted(home / "shop")
    assert "private.test" not in drafted.text and ".npmrc leads out of the project" in drafted.notes


def test_the_command_hides_secrets_runs_nothing_and_keeps_the_policy_out_of_git(home, start, monkeypatch):
    key = f"-----BEGIN PRIVATE KEY-----\n{'A' * 64}\n"
    files = {"certs/a[1].pem": key, "certs/ca.pem": "public", "pyproject.toml": ""}
    project = plant(home / "my project", files)
    git(project, "init")
    git(project, "add", "pyproject.toml")
    git(project, "remote", "add", "origin", f"https://me:{SECRET}@example.com/acme/shop.git")
    git(project, "config", "core.fsmonitor", ".venv/bin/git")
    programs_at(project / ".venv/bin", "git", "python", "python3", text=f"#!/bin/sh\ntouch {home}/ran\n")
    done = stockade("policy", "init", "--project", project, env={"PATH": f"{project}/.venv/bin:{SYSTEM}"})
    assert "https://example.com/acme/shop.git" in done.stdout and SECRET not in done.stdout
    assert not (home / "ran").exists() and "To commit it, delete" in done.stdout

    git(project, "config", "--unset", "core.fsmonitor")
    git(project, "add", ".")
    assert "certs/ca.pem" in git(project, "ls-files") and ".stockade" not in git(project, "ls-files")
    session = start("serve", "--policy", project / ".stockade/policy.yaml")
    assert session.call("list_directory", path="certs").text == "[FILE] ca.pem" and "git_push" not in session.tools()
    assert "File exists" in stockade("policy", "init", "--project", project).stderr
    assert "whole home" in stockade("policy", "init", "--project", home).stderr


def test_the_persons_choice_to_commit_the_policy_stands(home):
    tracked = plant(home / "tracked", {".stockade/team.yaml": ""})
    git(tracked, "init")
    git(tracked, "add", ".")
    own = plant(home / "own", {".stockade/.gitignore": "*.pins.json\n"})
    link(home / "linked/.stockade", home / "Documents")
    codes = [stockade("policy", "init", "--project", home / name).returncode for name in ("tracked", "own", "linked")]
    assert codes == [0, 0, 2] and os.listdir(home / "Documents") == ["diary"]
    assert not (tracked / ".stockade/.gitignore").exists()
    assert (own / ".stockade/.gitignore").read_text() == "*.pins.json\n"


# A day's work


class Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


@pytest.fixture
def registry(tmp_path):
    """A folder, and the address at which it is served."""
    folder = tmp_path / "registry"
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield folder, f"http://localhost:{server.server_port}"
        server.shutdown()


def zipped(files):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return data.getvalue()


def tarred(files):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w:gz") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    return data.getvalue()


def person(project, command, env=None):
    done = subprocess.run(shlex.split(command), cwd=project, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


@pytest.fixture
def agent(start):
    """Runs `policy init`, and gives a function that runs a command under that policy."""

    def agent(project, *options):
        (project / ".stockade/policy.yaml").unlink(missing_ok=True)
        done = stockade("policy", "init", "--project", project, *options)
        assert done.returncode == 0, done.stderr
        session = start("serve", "--policy", project / ".stockade/policy.yaml")
        session.timeout = 120

        def run(command, *, fails=False):
            result = session.call("run_command", command=shlex.split(command))
            succeeded = result.text.startswith("Exit code: 0")
            assert not result.failed and succeeded != fails, f"{result.text}\n{result.notice}"
            return result.text

        return run

    return agent


def test_a_day_with_uv_and_make(home, registry, agent):
    folder, url = registry
    for name in ("old", "new"):
        wheel = f"{name}-1.0-py3-none-any.whl"
        about = {"METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n", "WHEEL": "Wheel-Version: 1.0\n"}
        files = {f"{name}-1.0.dist-info/{part}": text for part, text in (about | {"RECORD": ""}).items()}
        plant(folder, {f"{name}/{wheel}": zipped(files | {f"{name}.py": "PRICE = 3\n"})})
    ours = Path(sys.executable).parent
    link(home / ".local/bin/uv", ours / "uv")
    link(home / ".local/bin/python3", os.path.realpath(sys.executable))
    link(home / ".local/bin/ruff", ours / "ruff")
    plant(home, {".config/uv/uv.toml": f'[[index]]\nurl = "{url}"\ndefault = true\n'})
    files = {
        "pyproject.toml": '[project]\nname = "shop"\nversion = "1"\ndependencies = ["old"]\n[tool.ruff]\n',
        "test_shop.py": "import old\ndef test_price(): assert old.PRICE == 3\ndef test_tax(): assert False\n",
        "Makefile": "PY ?= python3\ntest:\n\t@ruff --version\n\t@$(PY) -c 'import sys; print(sys.base_prefix)'\n",
    }
    project = plant(home / "shop", files)
    person(project, "uv sync")
    pins = CHECKOUT / "requirements.txt"
    person(project, f"{ours}/uv pip install --python .venv --compile-bytecode -c {pins} pytest", USER_ENV)
    store = tree_of(home / ".cache/uv")

    run = agent(project)
    assert stockade("policy", "check", "--strict", project / ".stockade/policy.yaml").returncode == 0
    assert "1 failed, 1 passed" in run("pytest -vs --tb=short", fails=True)
    assert "1 passed" not in run("pytest --lf", fails=True)
    assert "1 passed" in run("uv run pytest -k price")
    assert "1 file reformatted" in run("ruff format") and "\n\n\ndef" in (project / "test_shop.py").read_text()
    assert person(project, "make test") in run("make test")
    assert "network was disabled" in run("uv add new", fails=True)

    run = agent(project, "--network")
    run("uv add new")
    run("uv sync")
    assert (
        "3" in run("python -c 'import new; print(new.PRICE)'") and url not in (project / "pyproject.toml").read_text()
    )
    assert tree_of(home / ".cache/uv") == store


def test_a_day_with_pnpm(home, registry, agent):
    folder, url = registry
    for name in ("old", "new"):
        about = {"name": name, "version": "1.0.0"}
        archive = tarred({"package/package.json": json.dumps(about), "package/index.js": f"exports.name = '{name}'"})
        integrity = "sha512-" + base64.b64encode(hashlib.sha512(archive).digest()).decode()
        versions = {"1.0.0": about | {"dist": {"tarball": f"{url}/{name}.tgz", "integrity": integrity}}}
        listing = {"name": name, "dist-tags": {"latest": "1.0.0"}, "versions": versions}
        plant(folder, {name: json.dumps(listing), f"{name}.tgz": archive})
    tools = WORK / "pnpm-10.18.0-prettier-3.6.2"
    install_once(tools, ["npm", "install", "--silent", "--prefix", tools, "pnpm@10.18.0", "prettier@3.6.2"])
    for name in ("pnpm", "prettier"):
        link(home / ".local/bin" / name, (tools / "node_modules/.bin" / name).resolve())
    plant(home, {".npmrc": f"registry={url}\n//example.com/:_authToken={SECRET}\n"})
    scripts = {"test": "node -p \"require('old').name\"", "lint": "prettier --check .stockade"}
    files = {
        "package.json": json.dumps({"scripts": scripts, "dependencies": {"old": "1"}}),
        ".prettierrc": '{"singleQuote": true, "tabWidth": 4, "printWidth": 60}',
    }
    project = plant(home / "shop", files)
    person(project, "pnpm install")
    store = tree_of(home / ".local/share/pnpm")

    run = agent(project, "--network")
    assert "\nold" in run("pnpm test") and "All matched files use Prettier" in run("pnpm lint")
    run("pnpm add new")
    assert "new" in run("node -p \"require('new').name\"")
    assert tree_of(home / ".local/share/pnpm") == store


def installed(monkeypatch, program):
    """Put the machine's own copy on the PATH."""
    path = shutil.which(program, path=USER_ENV["PATH"])
    assert path, f"{program} is not installed. Run scripts/setup test."
    search_first(monkeypatch, os.path.dirname(path))


def test_a_day_with_cargo(home, registry, agent, monkeypatch):
    folder, url = registry
    installed(monkeypatch, "cargo")
    monkeypatch.setenv("RUSTUP_HOME", USER_ENV.get("RUSTUP_HOME", f"{USER_ENV['HOME']}/.rustup"))
    manifest = '[package]\nname = "{}"\nversion = "1.0.0"\nedition = "2021"\n'
    for name in ("old", "new"):
        files = {"Cargo.toml": manifest.format(name), "src/lib.rs": "pub const PRICE: u8 = 3;"}
        crate = tarred({f"{name}-1.0.0/{path}": text for path, text in files.items()})
        line = {"name": name, "vers": "1.0.0", "deps": [], "features": {}, "cksum": hashlib.sha256(crate).hexdigest()}
        plant(folder, {f"3/{name[0]}/{name}": json.dumps(line), f"{name}/1.0.0/download": crate})
    plant(folder, {"config.json": json.dumps({"dl": url})})
    settings = f'source.crates-io.replace-with = "acme"\nsource.acme.registry = "sparse+{url}/"\n'
    plant(home, {".cargo/config.toml": settings, ".cargo/credentials.toml": f'registry.token = "{SECRET}"'})
    test = "#[test]\nfn price() { assert_eq!(old::PRICE, 3) }\n#[test]\nfn tax() { panic!() }\n"
    files = {"Cargo.toml": manifest.format("shop") + '[dependencies]\nold = "1"\n', "src/lib.rs": test}
    project = plant(home / "shop", files)
    person(project, "cargo fetch")
    store = tree_of(home / ".cargo")

    run = agent(project, "--network")
    assert "1 passed" in run("cargo test --lib price")
    run("cargo add new@1")
    run("cargo fetch")
    assert "Compiling new" in run("cargo build")
    assert tree_of(home / ".cargo") == store


def test_a_day_with_go(home, registry, agent, monkeypatch):
    folder, url = registry
    installed(monkeypatch, "go")
    module = "module acme.test/tax\n"
    files = {"acme.test/tax@v1.0.0/go.mod": module, "acme.test/tax@v1.0.0/tax.go": "package tax\nconst Rate = 3\n"}
    listing = {"list": "v1.0.0\n", "v1.0.0.info": '{"Version": "v1.0.0"}', "v1.0.0.mod": module}
    plant(folder / "acme.test/tax/@v", listing | {"v1.0.0.zip": zipped(files)})
    plant(home, {".config/go/env": f"GOPROXY={url}\nGOSUMDB=off\n"})
    source = 'package shop\nimport "acme.test/tax"\nconst Rate = tax.Rate\n'
    project = plant(home / "shop", {"go.mod": "module shop\n\ngo 1.19\n", "shop.go": source})

    run = agent(project, "--network")
    assert "no required module" in run("go build ./...", fails=True)
    run("go get acme.test/tax")
    run("go build ./...")
    run("gofmt -w .")
    assert "\n\nconst" in (project / "shop.go").read_text() and not (home / "go/pkg/mod/acme.test").exists()


# Hooks

FIXER = '#!/bin/sh\nsed -i s/ugly/neat/ "$@"\n! grep -H forbidden "$@"\n'
WORDS = '#!/bin/sh\ngrep -q ^feat "$1" || { echo start with feat; exit 1; }\n'
PRE_COMMIT = """default_install_hook_types: [pre-commit, commit-msg, pre-push]
repos:
  - repo: local
    hooks:
      - {id: fix, name: fix, entry: tools/fix, language: script, files: txt$, stages: [pre-commit, pre-push]}
      - {id: words, name: words, entry: tools/words, language: script, stages: [commit-msg]}
"""
LEFTHOOK = """pre-commit:
  commands:
    fix: {glob: "*.txt", run: "tools/fix {staged_files}", stage_fixed: true}
commit-msg:
  commands:
    words: {run: "tools/words {1}"}
pre-push:
  commands:
    fix: {glob: "*.txt", run: "tools/fix {push_files}"}
"""
HUSKY = {
    ".husky/pre-commit": "npx lint-staged\n",
    ".husky/commit-msg": 'tools/words "$1"\n',
    ".husky/pre-push": "tools/fix $(git diff --name-only origin/main -- '*.txt')\n",
    ".lintstagedrc.json": '{"*.txt": "tools/fix"}',
}


def with_pre_commit(home, project):
    """As pipx installs it: in an environment of its own, with a link on the PATH."""
    tool = WORK / "pre-commit-4.7.0"
    uv = [sys.executable, "-m", "uv", "-q"]
    install = [*uv, "pip", "install", "--compile-bytecode", "--python", tool, "pre-commit==4.7.0"]
    install_once(tool, [*uv, "venv", "--python", os.path.realpath(sys.executable), tool], install)
    link(home / ".local/bin/pre-commit", tool / "bin/pre-commit")
    plant(project, {".pre-commit-config.yaml": PRE_COMMIT})
    return "pre-commit install"


def with_node_packages(project, *packages):
    folder = WORK / "-".join(packages)
    install_once(folder, ["npm", "install", "--silent", "--ignore-scripts", "--prefix", folder, *packages])
    shutil.copytree(folder, project, symlinks=True, dirs_exist_ok=True)


def with_husky(home, project):
    with_node_packages(project, "husky@9.1.7", "lint-staged@15.5.2")
    plant(project, HUSKY)
    return "node_modules/.bin/husky"


def with_lefthook(home, project):
    with_node_packages(project, "lefthook@2.3.3")
    plant(project, {"lefthook.yml": LEFTHOOK})
    return "node_modules/.bin/lefthook install"


@pytest.mark.parametrize("manager", [with_pre_commit, with_husky, with_lefthook])
def test_a_day_with_hooks(home, start, manager, tmp_path):
    """With a tracked file that is hidden, and a file that is only partly staged."""
    lines = "".join(f"line {number}\n" for number in range(10))
    repo = Repo(home / "shop")
    programs_at(repo.path, "tools/fix", text=FIXER)
    programs_at(repo.path, "tools/words", text=WORDS)
    repo.write({".gitignore": "node_modules\n", "a.txt": lines, ".env": SECRET})
    install = manager(home, repo.path)
    repo.git("add", ".")
    repo.git("commit", "-qm", "Start")
    repo.publish(home / "remote.git")
    repo.git("fetch", "-q")
    repo.git("remote", "set-head", "origin", "main")
    repo.git("switch", "-qc", "agent/a")
    repo.commit({"b.txt": "forbidden\n"})
    person(repo.path, install)
    repo.write({"a.txt": f"ugly\n{lines}"})
    repo.git("add", "a.txt")
    repo.write({"a.txt": f"ugly\n{lines}not staged\n", ".env": f"{SECRET} edited"})

    prefix = as_ordinary_user(tmp_path) if manager is with_husky else ()
    plant(home, {".gitconfig": "[safe]\ndirectory = *\n"})
    done = stockade("policy", "init", "--project", repo.path, prefix=prefix)
    policy = repo.path / ".stockade/policy.yaml"
    assert done.returncode == 0 and [*load(str(policy), installation()).warnings] == [], done.stderr
    policy.write_text(policy.read_text().replace("# push:", "push:"))
    repo.session = start("git", "--policy", policy, prefix=prefix)
    repo.session.timeout = 120

    first = repo.call("commit", message="No prefix")
    if manager is with_pre_commit:  # it fails when it has fixed a file, and stages nothing
        assert first.failed and "files were modified by this hook" in first.text, first.blocks
        assert repo.git("diff", "--", "a.txt").count("\n+") == 3
        repo.write({"a.txt": f"neat\n{lines}"})
        repo.ok("add", files=["a.txt"])
        repo.write({"a.txt": f"neat\n{lines}not staged\n"})
        first = repo.call("commit", message="No prefix")
    assert first.failed and "start with feat" in first.text, first.blocks
    result = repo.call("commit", message="feat: tidy")
    assert result.notice == "The pre-commit hook passed.\nThe commit-msg hook passed.", result.blocks
    assert repo.git("show", "HEAD:a.txt") == f"neat\n{lines}".strip() and repo.git("stash", "list") == ""
    assert (repo.path / "a.txt").read_text() == f"neat\n{lines}not staged\n"
    assert repo.git("status", "-s") == " M .env\n M a.txt"

    result = repo.call("push", remote="origin", branch="agent/a")
    assert result.failed and "b.txt:forbidden" in result.text, result.blocks
    assert repo.git("ls-remote", "origin", "agent/a") == ""


def test_hooks_are_turned_on_only_where_there_are_some(home):
    repo = Repo(home / "shop")
    assert not Drafted(repo.path).policy.document.git.hooks.run
    programs_at(home, "hooks/pre-push")
    repo.git("config", "core.hooksPath", home / "hooks")
    drafted = Drafted(repo.path)
    hooks = drafted.policy.document.git.hooks
    assert hooks.run and hooks.read == () and "If you trust it" in drafted.notes

    repo.git("config", "--unset", "core.hooksPath")
    repo.git("config", "--global", "core.hooksPath", "~/hooks")
    assert Drafted(repo.path).policy.document.git.hooks.read == (str(home / "hooks"),)


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("lefthook.yml", "extends: [ci/*.yml, ../other.yml]\nsource_dir: ./scripts/hooks/"),
        (".config/lefthook.jsonc", '{"extends": ["ci/*.yml",], // more\n"source_dir": "scripts//hooks"}'),
    ],
)
def test_what_lefthooks_configuration_names_is_protected(home, file, text):
    project = plant(home / "shop", {file: text, "ci/hooks.yml": "rc: env.sh"})
    files = Drafted(project).policy.files
    for name in (file, "lefthook-local.toml", "ci/hooks.yml", "ci/new.yml", "scripts/hooks/pre-commit/a", "env.sh"):
        assert decide_path(files, str(project / name), "write").denied, name
    assert not decide_path(files, str(project / "scripts/build.sh"), "write").denied
