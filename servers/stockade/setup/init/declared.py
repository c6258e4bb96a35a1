"""What a project declares: its ecosystems, its tools, the programs in its scripts and its development servers."""

import os
import re
from collections.abc import Iterable

from wcmatch import glob

from stockade.setup.init import makefiles, shell
from stockade.setup.init.knowledge import Ecosystem, ecosystems
from stockade.setup.init.project import Project
from stockade_policy.scalars import MAX_PORT

_WORD = re.compile(r"[\w.][\w.+/-]*", re.ASCII)
_SHELL_SCRIPT = re.compile(r"#!.*sh\b")
_UNKNOWN_START = re.compile(r"^(.*\$[^/]*+/)?(\.\./)*")
_PACKAGE = re.compile(r"@?[\w./-]+", re.ASCII)
_PORT = re.compile(r"(?:--port[ =]|-p |\bPORT=)([0-9]{4,5})\b")
_TARGETS = re.compile(r"^(\w[\w ./-]*):(?!:?=)", re.MULTILINE)
_SERVER_PORT = re.compile(r"\b(?:server|devServer): *\{[^{}]{0,1000}\bport: *([0-9]{4,5})\b")
_SERVING_SCRIPTS = ("dev", "start", "serve")
_MAX_GLOBS = 100
_MAX_DJANGO_SCRIPTS = 3


def _shows(project: Project, sign: str) -> bool:
    return any(project.lookup([sign])) if "#" in sign else project.has(sign)


def ecosystems_of(project: Project) -> dict[str, Ecosystem]:
    """One for each language. Where signs of several show, the first in the table wins."""
    table = ecosystems().ecosystems
    chosen: dict[str, str] = {}
    for name, ecosystem in table.items():
        if any(setting.text.partition("@")[0] == name for setting in project.lookup(ecosystem.named_by)):
            chosen.setdefault(ecosystem.language, name)
    for name, ecosystem in table.items():
        if any(_shows(project, sign) for sign in ecosystem.signs):
            chosen.setdefault(ecosystem.language, name)
    return {name: ecosystem for name, ecosystem in table.items() if name in chosen.values()}


def _matching(names: Iterable[str], patterns: Iterable[str]) -> list[str]:
    return glob.globfilter(list(names), list(patterns)[:_MAX_GLOBS], flags=glob.GLOBSTAR | glob.NEGATE)


def _folders(project: Project, ecosystem: Ecosystem) -> list[str]:
    """The top of the project, and each member of its workspace."""
    patterns = [setting.text.removeprefix("./").rstrip("/") for setting in project.lookup(ecosystem.members)]
    if not patterns:
        return [""]
    return ["", *_matching(sorted({os.path.dirname(name) for name in project.files} - {""}), patterns)]


def packages(project: Project, ecosystem: Ecosystem) -> set[str]:
    """The names of the dependencies and of the tools that have settings."""
    names = set()
    for folder in _folders(project, ecosystem):
        for setting in project.lookup(ecosystem.declared, at=folder):
            for text in (setting.key, setting.text):
                if found := _PACKAGE.match(text.strip()):
                    names.add(found[0].lower().replace("_", "-"))
    return names


def programs_in_scripts(project: Project, ecosystem: Ecosystem) -> list[str]:
    """The programs that the ecosystem's scripts and recipes run."""
    texts = [each.text for at in _folders(project, ecosystem) for each in project.lookup(ecosystem.scripts, at=at)]
    if ecosystem.recipes:
        texts += makefiles.commands_in(map(project.text, _matching(project.files, ecosystem.recipes)))
    return programs_in(project, texts)


def programs_in(project: Project, texts: Iterable[str]) -> list[str]:
    """The names and paths that these shell texts run, and those that the project's shell scripts among them run."""
    programs: dict[str, None] = {}
    waiting = list(dict.fromkeys(texts))
    for text in waiting:
        for word in shell.programs_run(text):
            if word in programs or not word.isprintable():
                continue
            programs[word] = None
            for name in _files_meant(project, word):
                programs[f"./{name}"] = None
                script = project.text(name)
                if (name.endswith(".sh") or _SHELL_SCRIPT.match(script)) and script not in waiting:
                    waiting.append(script)
    return list(programs)


def _files_meant(project: Project, word: str) -> list[str]:
    """The files that a path may stand for. It can start in any folder, or with a variable."""
    if "/" not in word or word.startswith("/"):
        return []
    ending = "/" + _UNKNOWN_START.sub("", os.path.normpath(word))
    return [name for name in project.files_by_name.get(os.path.basename(ending), ()) if f"/{name}".endswith(ending)]


def targets(project: Project, ecosystem: Ecosystem) -> set[str]:
    """Those of the Makefile at the top."""
    lines = [line for name in ecosystem.signs for line in _TARGETS.findall(project.text(name))]
    return {target for line in lines for target in line.split()}


def dev_scripts(project: Project, ecosystem: Ecosystem) -> dict[str, list[int]]:
    """The scripts that start a known server, with their ports."""
    scripts: dict[str, list[int]] = {}
    for folder in _folders(project, ecosystem):
        for script in project.lookup(ecosystem.scripts, at=folder):
            if script.key not in _SERVING_SCRIPTS:
                continue
            for server, usual in ecosystems().dev_servers.items():
                if re.search(rf"(?<![\w./-]){server}(?![\w./-]| build| preview| start)", script.text):
                    named = _PORT.search(script.text)
                    port = int(named[1]) if named else _configured_port(project, folder, server) or usual
                    if 1024 <= port <= MAX_PORT:
                        scripts.setdefault(script.key, []).append(port)
    return scripts


def _configured_port(project: Project, folder: str, server: str) -> int | None:
    """From a file such as vite.config.ts, if the port is written there as a number."""
    for ending in ("js", "mjs", "ts", "mts"):
        if found := _SERVER_PORT.search(project.text(os.path.join(folder, f"{server}.config.{ending}"))):
            return int(found[1])
    return None


def django_scripts(project: Project) -> list[str]:
    """Django's manage.py at the top or one folder down, as it is named from the top and from its own folder."""
    paths = [path for path in _matching(project.files, ["manage.py", "*/manage.py"]) if _WORD.fullmatch(path)]
    paths = [path for path in paths if "django" in project.text(path).lower()]
    return list(dict.fromkeys(["manage.py", *paths[:_MAX_DJANGO_SCRIPTS]])) if paths else []
