"""What well-known servers need that their entries do not show."""

import hashlib
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path

from stockade.calls.tool import Failure
from stockade.guards.git_directories import top_of
from stockade.setup.adopt.conversion import Trial, values_of
from stockade.setup.adopt.entry import Entry
from stockade.setup.adopt.needs import Needs, has_own_folder
from stockade.setup.init.knowledge import ecosystems
from stockade.setup.init.project import Project
from stockade.setup.init.registries import registries
from stockade_policy import scalars

_MEMORY_CODE = "node_modules/@modelcontextprotocol/server-memory/dist"
_BROWSERS = ("/opt/google/chrome", "/opt/microsoft/msedge")
_PUBLIC_ONLY = "It reaches public addresses only. For a local site, add its localhost:PORT under `network`."


def _xdg(variable: str, usual: str) -> Path:
    return Path(os.environ.get(variable) or Path.home() / usual)


def _add_registry(needs: Needs, ecosystem: str) -> None:
    project = Project(needs.entry.project or Path.cwd())
    found = registries(project, ecosystems().ecosystems[ecosystem], {})
    for host in found.hosts:
        needs.reach(host)
    needs.env |= {name: scalars.escape(value) for name, value in found.env.items() if name not in needs.entry.env}
    needs.notes += project.notes


def _npx(needs: Needs) -> None:
    _add_registry(needs, "npm")


def _uvx(needs: Needs) -> None:
    _add_registry(needs, "uv")
    pythons = Path(os.environ.get("UV_PYTHON_INSTALL_DIR") or _xdg("XDG_DATA_HOME", ".local/share") / "uv/python")
    if pythons.is_dir():
        needs.read.append(scalars.escape(str(pythons)))
        needs.env["UV_PYTHON_INSTALL_DIR"] = scalars.escape(str(pythons))


def _memory_installations(entry: Entry) -> list[Path]:
    named = [shutil.which(word) or entry.host_path(word) for word in entry.words[1:] if word.endswith(".js")]
    named += filter(None, [shutil.which("mcp-server-memory"), shutil.which(entry.words[0])])
    folders = [path.parent for name in named if "server-memory" in str(path := Path(name).resolve())]
    for cache in Project(Path.cwd()).lookup(ecosystems().ecosystems["npm"].places["cache"]):
        folders += Path(cache.text).expanduser().glob(f"_npx/*/{_MEMORY_CODE}")
    return [*folders, (entry.project or Path.cwd()) / _MEMORY_CODE]


def _memory_file(entry: Entry) -> Path | None:
    """Unless it is given an absolute path, it keeps the file beside its own code."""
    given = entry.env.get("MEMORY_FILE_PATH", "")
    if entry.expand(given).startswith(("/", "~")):
        return Path(entry.fixed_path(given)).resolve()
    names = [given] if given else ["memory.jsonl", "memory.json"]
    paths = [folder / name for folder in _memory_installations(entry) for name in names]
    found = sorted({path.resolve() for path in paths if path.is_file()})
    if len(found) > 1:
        raise Failure(f"its data may be in {found[0]} or in {found[1]}. Set MEMORY_FILE_PATH, and run this again")
    return found[0] if found else None


def _unused_folder(name: str) -> Path:
    folder = _xdg("XDG_DATA_HOME", ".local/share") / "stockade" / name
    number = 1
    while any(folder.glob("*")):
        number += 1
        folder = folder.with_name(f"{name}-{number}")
    return folder


def _memory(needs: Needs) -> None:
    """It saves by renaming a draft, so its file needs a folder."""
    file = _memory_file(needs.entry)
    has_data = bool(file and file.is_file() and file.stat().st_size)
    if not file:
        file = _unused_folder("memory") / "memory.jsonl"
        needs.notes.append(f"No earlier memory was found. It keeps it in {file}.")
    elif not has_own_folder(file):
        if "node_modules" not in file.parts and top_of(str(file.parent)):
            raise Failure(f"to save {file} it needs a folder of its own. Move the file into one, and run this again")
        moved = _unused_folder("memory") / file.name
        needs.preparation.moves[file] = moved
        needs.notes.append(f"To be saved, {file} needs a folder of its own. It moves to {moved}, and a link stays.")
        file = moved
    needs.preparation.folders.append(file.parent)
    needs.write.append(scalars.escape(str(file.parent)))
    needs.env["MEMORY_FILE_PATH"] = scalars.escape(str(file))
    needs.settled.add("MEMORY_FILE_PATH")
    needs.trial = Trial("read_graph", {}, "entityType" if has_data else "")


def _sqlite(needs: Needs) -> None:
    if not any(values_of(needs.entry.words, "--db-path")):
        raise Failure("its database is in whichever folder it starts in. Give it --db-path, and run this again")
    needs.trial = Trial("list_tables", {})


def _fetch(needs: Needs) -> None:
    needs.network.append("public")
    needs.notes.append(_PUBLIC_ONLY)
    # Where it finds Node, it installs a package beside its own code, to simplify pages.
    if os.path.basename(needs.entry.words[0]) != "uvx":
        needs.env["PATH"] = "/nonexistent"
        needs.notes.append("Its code is read-only now, so it simplifies pages without Node.")
    elif shutil.which("node"):
        _add_registry(needs, "npm")


def _browser_profile(entry: Entry) -> Path | None:
    """The one that holds the person's logins. Its name ends in a hash of the folder in which it was used."""
    found = sorted(_xdg("XDG_CACHE_HOME", ".cache").glob("ms-playwright*/mcp-*"))
    if entry.project:
        ending = hashlib.sha256(os.fsencode(entry.project)).hexdigest()[:7]
        found = [path for path in found if path.name.endswith(ending) or not re.search(r"-[0-9a-f]{7}$", path.name)]
    if len(found) > 1:
        raise Failure(
            f"its browser profile may be {found[0]} or {found[1]}. "
            "Give it --user-data-dir or --isolated, and run this again"
        )
    return found[0] if found else None


def _playwright(needs: Needs) -> None:
    entry = needs.entry
    options = {word.partition("=")[0] for word in entry.words}
    if outside := options & {"--extension", "--cdp-endpoint"}:
        raise Failure(f"with {outside.pop()} it drives a browser that is outside any sandbox")
    if "--sandbox" in options:
        raise Failure("the browser's own sandbox, which --sandbox asks for, cannot start inside ours")
    needs.network.append("public")
    needs.unix_sockets = True
    needs.env |= {"PLAYWRIGHT_MCP_SANDBOX": "false", "PLAYWRIGHT_MCP_HEADLESS": "true"}
    needs.notes += [_PUBLIC_ONLY, "The browser has no window, and our sandbox takes the place of its own."]

    downloads = Path(os.environ.get("PLAYWRIGHT_BROWSERS_PATH") or _xdg("XDG_CACHE_HOME", ".cache") / "ms-playwright")
    if downloaded := sorted(downloads.glob("*-[0-9]*/INSTALLATION_COMPLETE")):
        needs.env["PLAYWRIGHT_BROWSERS_PATH"] = scalars.escape(str(downloads))
    folders = [*(str(mark.parent) for mark in downloaded), *filter(os.path.isdir, _BROWSERS)]
    folders += [os.path.dirname(entry.fixed_path(word)) for word in values_of(entry.words, "--executable-path")]
    needs.read += [scalars.escape(folder) for folder in folders if not folder.startswith("/usr/")]

    if not (options & {"--output-dir", "--config"} or "PLAYWRIGHT_MCP_OUTPUT_DIR" in entry.env):
        output = _unused_folder("playwright")
        needs.preparation.folders.append(output)
        needs.write.insert(0, scalars.escape(str(output)))  # the first grant is where it starts
        needs.env["PLAYWRIGHT_MCP_OUTPUT_DIR"] = scalars.escape(str(output))
        needs.notes.append(f"It saves screenshots and downloads in {output}.")

    chosen = options & {"--isolated", "--user-data-dir", "--config"} or "PLAYWRIGHT_MCP_USER_DATA_DIR" in entry.env
    if not chosen and (profile := _browser_profile(entry)):
        needs.write.append(scalars.escape(str(profile)))
        needs.env["PLAYWRIGHT_MCP_USER_DATA_DIR"] = scalars.escape(str(profile))
    needs.trial = Trial("browser_navigate", {"url": "about:blank"})


_RECIPES: dict[str, Callable[[Needs], None]] = {
    r"npx|npm|pnpx|bunx": _npx,
    r"uvx?": _uvx,
    r"@modelcontextprotocol/server-memory|mcp-server-memory": _memory,
    r"mcp[-_]server[-_]sqlite": _sqlite,
    r"mcp[-_]server[-_]fetch": _fetch,
    r"@playwright/mcp|playwright-mcp|mcp-server-playwright": _playwright,
}


def apply(needs: Needs) -> None:
    for name, recipe in _RECIPES.items():
        pattern = rf"(.*/)?({name})(/dist/index\.js|/cli\.js|(@|==)[\w.^~-]+)?"
        if any(re.fullmatch(pattern, word) for word in needs.entry.words):
            recipe(needs)
