"""The first policy of a project, from what is in it."""

import json
import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from stockade.monitor import host
from stockade.monitor.toolchain import needs
from stockade_policy import remotes
from stockade_policy.scalars import BadValue

Rule = dict[str, Any]

_SKIPPED = {".git", ".venv", "venv", "node_modules", "target", "__pycache__"}
_MAY_HOLD_KEY = re.compile(r".*\.(pem|key|json|tfvars)|\.npmrc|\.yarnrc\.yml")
_KEY = re.compile(rb"PRIVATE KEY-----|_auth(Token)? *= *[^$\s]|npmAuthToken")
_ALWAYS_SECRET = re.compile(r".*\.(p12|pfx|jks|keystore|tfstate)|secrets?\.(ya?ml|json|toml)|credentials\.json")
_RUN_LATER = (".github", ".gitlab-ci.yml", ".pre-commit-config.yaml", ".venv", "venv")
_PYTHON_PROJECT = ("pyproject.toml", "setup.py", "requirements.txt", "pytest.ini", "tox.ini")
_CHECKS = ("test", "check", "lint", "typecheck")


def _flow(value: object) -> str:
    """YAML on one line. It is dumped inside a list, since a lone scalar would get an end-of-document mark."""
    text = yaml.safe_dump([value], default_flow_style=True, width=1 << 20, allow_unicode=True, sort_keys=False)
    return text.strip()[1:-1].replace("${", "$${")


def _with_tilde(path: str) -> str:
    return re.sub(f"^{re.escape(str(Path.home()))}(?=/)", "~", path)


def _looks_secret(path: Path) -> bool:
    if _ALWAYS_SECRET.fullmatch(path.name):
        return True
    if _MAY_HOLD_KEY.fullmatch(path.name) and path.is_file():
        with suppress(OSError), open(path, "rb") as file:
            return bool(_KEY.search(file.read(1 << 14)))
    return False


def _secrets(root: Path) -> Iterator[str]:
    """A pattern for each file that looks like a secret, with its glob characters escaped."""
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = sorted(set(subfolders) - _SKIPPED)
        for name in sorted(names):
            path = Path(folder, name)
            if _looks_secret(path):
                yield "/" + re.sub(r"[*?\[\\]", r"\\\g<0>", str(path.relative_to(root)))


def _text(path: Path) -> str:
    return path.read_text("utf-8-sig", "replace") if path.is_file() else ""


def _npm_commands(root: Path) -> list[list[str]]:
    with suppress(ValueError, AttributeError, TypeError):  # the file is missing, or has another shape
        scripts = json.loads(_text(root / "package.json")).get("scripts", {})
        names = [name for name in _CHECKS if name in scripts]
        return [["test"] if name == "test" else ["run", name] for name in names]
    return []


def _make_commands(root: Path) -> list[list[str]]:
    makefile = _text(root / "Makefile")
    return [[name] for name in _CHECKS if re.search(f"^{name} *:", makefile, re.MULTILINE)]


def _programs(root: Path) -> dict[str, Rule]:
    programs: dict[str, Rule] = {}
    if any((root / name).exists() for name in _PYTHON_PROJECT):
        programs["pytest"] = {
            "flags": ["-q", "-x", "-v"],
            "options": {"-k": "text", "--maxfail": "integer"},
            "arguments": "path",
        }
        programs["ruff check"] = {"arguments": "path"}
    if commands := _npm_commands(root):
        programs["npm"] = {"exact": commands, "memory": "4GB"}
    if commands := _make_commands(root):
        programs["make"] = {"exact": commands, "write": "staged"}
    if (root / "Cargo.toml").exists():
        programs["cargo"] = {
            "exact": [["test"], ["check"]],
            "write": "staged",
            "memory": "4GB",
            "read": [path for path in ("~/.rustup", "~/.cargo/registry") if os.path.exists(os.path.expanduser(path))],
            "env": {"RUSTUP_HOME": "~/.rustup", "CARGO_TARGET_DIR": "target", "CARGO_HOME": "~/.cargo"},
        }
    if (root / "go.mod").exists():
        programs["go"] = {
            "exact": [["test", "./..."], ["vet", "./..."]],
            "cache": True,
            "memory": "4GB",
            "read": ["~/go/pkg/mod"],
            "env": {"GOMODCACHE": "~/go/pkg/mod"},
        }
    return programs


def _commands(root: Path) -> Iterator[str]:
    for key, rule in _programs(root).items():
        needed = needs(key.split()[0], [".venv/bin", "venv/bin"], str(root))
        if needed is None:
            if key != "ruff check":
                yield f"    # {key} is not installed here."
            continue
        search_path, toolchain = needed
        read = [_with_tilde(folder) for folder in toolchain]
        if key == "cargo":  # the rest of ~/.cargo holds the registry's token
            read = [folder for folder in read if folder != "~/.cargo"]
        rule["path"] = [_with_tilde(folder) for folder in search_path]
        rule["read"] = rule.get("read", []) + read

        yield f"    {key}:"
        for name, value in rule.items():
            if value:
                yield f"      {name}: {_flow(value)}"
        if (root / ".env").exists():
            yield "      # reveal: [.env]   # if the tests need it; the model could then print it"


def _remotes(root: Path) -> Iterator[str]:
    listed = subprocess.run([host.program("git"), "remote", "-v"], cwd=root, capture_output=True, text=True).stdout
    for url in dict.fromkeys(re.findall(r"\t(.*) \(\w+\)", listed)):
        with suppress(BadValue):
            location = remotes.parse(url)
            plain = os.path.normpath(root / location.path) if location.scheme == "file" else location.url
            yield f"    - url: {_flow(plain)}"
            yield "      # push: [agent/*]   # the branches that the model may push"


def draft(root: Path, path: Path) -> str:
    lines = ["# Whatever is not granted here is denied. `stockade policy check` shows the effect.", "version: 1", ""]
    project = "." if path.parent == root / ".stockade" else _with_tilde(str(root))
    lines += ["files:", f"  write: {_flow([project])}"]
    if secrets := list(_secrets(root)):
        lines.append(f"  hide: {_flow(secrets)}   # these look like secrets; .env is hidden anyway")
    if later := [f"/{name}" for name in _RUN_LATER if (root / name).exists()]:
        lines.append(f"  protect: {_flow(later)}   # you or your CI run what is in these")
    lines += ["", "history: {full: confirm}   # ask before a change that `stockade undo` could not take back"]
    lines += ["", "filesystem: {}"]
    if (root / ".git").exists():
        if rules := list(_remotes(root)):
            lines += ["", "git:", "  remotes:   # listed ones may be fetched", *rules]
        else:
            lines += ["", "git: {}"]
    if programs := list(_commands(root)):
        lines += ["", "command:", "  programs:   # these run the project's code, so their sandbox is the boundary"]
        lines += programs
    return "\n".join(lines) + "\n"
