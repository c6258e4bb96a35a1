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
_CHECKS = ("test", "check", "lint", "typecheck")


def _flow(value: object) -> str:
    text = yaml.safe_dump([value], default_flow_style=True, width=1 << 20, allow_unicode=True, sort_keys=False)
    return text.strip()[1:-1].replace("${", "$${")


def _short(path: str) -> str:
    return re.sub(f"^{re.escape(str(Path.home()))}(?=/)", "~", path)


def _secrets(root: Path) -> Iterator[str]:
    for folder, names, files in os.walk(root):
        names[:] = sorted(set(names) - _SKIPPED)
        for path in (Path(folder, name) for name in sorted(files)):
            secret = bool(_ALWAYS_SECRET.fullmatch(path.name))
            if _MAY_HOLD_KEY.fullmatch(path.name) and path.is_file():
                with suppress(OSError), open(path, "rb") as file:
                    secret |= bool(_KEY.search(file.read(1 << 14)))
            if secret:
                yield "/" + re.sub(r"[*?\[\\]", r"\\\g<0>", str(path.relative_to(root)))


def _text(path: Path) -> str:
    return path.read_text("utf-8-sig", "replace") if path.is_file() else ""


def _programs(root: Path) -> Iterator[tuple[str, Rule]]:
    if any(
        (root / name).exists() for name in ("pyproject.toml", "setup.py", "requirements.txt", "pytest.ini", "tox.ini")
    ):
        grammar = {"flags": ["-q", "-x", "-v"], "options": {"-k": "text", "--maxfail": "integer"}, "arguments": "path"}
        yield "pytest", grammar | {"env": {"PYTEST_ADDOPTS": "-o cache_dir=/tmp/pytest"}}
        yield "ruff check", {"arguments": "path", "env": {"RUFF_NO_CACHE": "true"}}
    with suppress(ValueError, AttributeError, TypeError):
        scripts = json.loads(_text(root / "package.json")).get("scripts", {})
        if forms := [["test"] if name == "test" else ["run", name] for name in _CHECKS if name in scripts]:
            yield "npm", {"exact": forms, "memory": "4GB"}
    if targets := [[name] for name in _CHECKS if re.search(f"^{name} *:", _text(root / "Makefile"), re.MULTILINE)]:
        yield "make", {"exact": targets, "write": True}
    if (root / "Cargo.toml").exists():
        homes = {"RUSTUP_HOME": "~/.rustup", "CARGO_TARGET_DIR": "target", "CARGO_HOME": "~/.cargo"}
        read = [path for path in ("~/.rustup", "~/.cargo/registry") if os.path.exists(os.path.expanduser(path))]
        yield "cargo", {"exact": [["test"], ["check"]], "write": True, "memory": "4GB", "read": read, "env": homes}
    if (root / "go.mod").exists():
        rule = {
            "exact": [["test", "./..."], ["vet", "./..."]],
            "cache": True,
            "memory": "4GB",
            "read": ["~/go/pkg/mod"],
        }
        yield "go", rule | {"env": {"GOMODCACHE": "~/go/pkg/mod"}}


def _commands(root: Path) -> Iterator[str]:
    for key, rule in _programs(root):
        if (found := needs(key.split()[0], [".venv/bin", "venv/bin"], str(root))) is None:
            if key != "ruff check":
                yield f"    # {key} is not installed here."
            continue
        path, read = ([_short(each) for each in paths] for paths in found)
        if key == "cargo":  # the rest of ~/.cargo holds the registry's token
            read = [each for each in read if each != "~/.cargo"]
        yield f"    {key}:"
        for name, value in (rule | {"path": path, "read": [*rule.get("read", ()), *read]}).items():
            yield from [f"      {name}: {_flow(value)}"] if value else []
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
    lines += ["files:", f"  write: {_flow(['.' if path.parent == root / '.stockade' else _short(str(root))])}"]
    if secrets := list(_secrets(root)):
        lines.append(f"  hide: {_flow(secrets)}   # these look like secrets; .env is hidden anyway")
    if later := [f"/{name}" for name in _RUN_LATER if (root / name).exists()]:
        lines.append(f"  protect: {_flow(later)}   # you or your CI run what is in these")
    lines += ["", "filesystem: {}"]
    if (root / ".git").exists():
        rules = list(_remotes(root))
        lines += ["", *(["git:", "  remotes:   # listed ones may be fetched", *rules] if rules else ["git: {}"])]
    if programs := list(_commands(root)):
        lines += [
            "",
            "command:",
            "  programs:   # these run the project's code, so their sandbox is the boundary",
            *programs,
        ]
    return "\n".join([*lines, ""])
