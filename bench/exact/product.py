"""An installation of Stockade that serves both twins, and its commands."""

import json
import os
import re
import subprocess
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from exact import schemas
from exact.databases import TWINS
from stockade.attacks.session import Session


class CommandFailed(Exception):
    pass


@dataclass
class Reply:
    """With the names of its twin taken out."""

    failed: bool
    text: str
    notice: str
    file: str | None = None

    @property
    def refused(self):
        return self.failed and self.text.startswith("Access denied")

    @property
    def error(self):
        found = self.failed and re.match(r"ERROR (\w{5}):", self.text)
        return found[1] if found else ""

    def __str__(self):
        return " | ".join(filter(None, (self.text, self.notice, self.file)))


def _neutral(text):
    return re.sub("|".join(TWINS), "twin", text)


@cache
def _drops_views(stockade):
    return "--drop-views" in subprocess.run([*stockade, "role", "--help"], capture_output=True, text=True).stdout


@cache
def _judges_effects(stockade):
    """Older releases reject these keys, and undo no rows."""
    writes = {"url": "${WRITER}", "tables": ["a"], "side_effects": ["b"], "irreversible": "allow"}
    with tempfile.TemporaryDirectory() as folder:
        policy = Path(folder, "policy.yaml")
        policy.write_text(
            json.dumps({"version": 1, "postgres": {"databases": {"a": {"url": "${A}", "writes": writes}}}})
        )
        argv = [*stockade, "policy", "check", str(policy)]
        done = subprocess.run(argv, capture_output=True, text=True, env={"HOME": folder}, cwd=folder)
    return not (done.returncode and re.search("side_effects|irreversible", done.stdout + done.stderr))


class Product:
    def __init__(self, stockade, folder, databases):
        self._stockade, self._folder, self._databases = tuple(stockade), folder, databases
        self._policy = folder / "policy.yaml"
        self._env = {"PATH": os.environ["PATH"], "HOME": str(folder / "home"), "LANG": "C.UTF-8"}
        self._urls = {twin: [databases.own_login(twin)] * 2 for twin in TWINS}
        self._exports = 0
        self.judges_effects = _judges_effects(self._stockade)

    def start(self, resources):
        for name in ("home", "out"):
            (self._folder / name).mkdir()
        self._write_policy()
        self.apply_role()
        self._write_policy()
        argv = [*self._stockade, "postgres", "--policy", str(self._policy)]
        self._session = resources.enter_context(Session(argv, self._env, str(self._folder)))
        self._session.initialize()
        self.has_dry_run = "dry_run" in self._session.tools()["execute"]["inputSchema"]["properties"]

    def _write_policy(self):
        schema = self._databases.schema
        writes = {"tables": schemas.listed(schema, "tables"), "max_affected_rows": 1000}
        if self.judges_effects:
            writes |= {"side_effects": schemas.listed(schema, "side_effects"), "irreversible": "allow"}
        rules = schemas.rules(schema) | {"max_rows": 5000, "export": {"max_rows": 5000}}
        databases = {
            self._databases.name(twin): {"url": reader, **rules, "writes": {"url": writer, **writes}}
            for twin, (reader, writer) in self._urls.items()
        }
        limits = {"calls_per_minute": 10**8, "output_chars": 1_000_000}
        policy = {"version": 1, "limits": limits, "files": {"write": ["out"]}, "postgres": {"databases": databases}}
        self._policy.write_text(json.dumps(policy, ensure_ascii=False))

    def _command(self, *words, check=True):
        argv = [*self._stockade, *words, "--policy", str(self._policy)]
        options = {"env": self._env, "cwd": self._folder, "stdin": subprocess.DEVNULL, "timeout": 120}
        done = subprocess.run(argv, capture_output=True, text=True, **options)
        if check and done.returncode:
            raise CommandFailed(f"stockade {words[0]} failed", done.stdout + done.stderr)
        return done

    def _role_of(self, twin):
        return self._databases.url(twin), "--database", self._databases.name(twin)

    def apply_role(self):
        if self._databases.schema.enforce == "database":
            for twin in TWINS:
                lines = self._command("role", *self._role_of(twin), "--apply").stdout.splitlines()
                self._urls[twin] = [line.partition(": ")[2] for line in lines if ": postgres" in line]

    def drop_views(self):
        for twin in TWINS:
            if _drops_views(self._stockade):
                self._command("role", *self._role_of(twin), "--drop-views")
                continue
            ours = "SELECT oid::regnamespace::text FROM pg_namespace WHERE nspname ^@ 'stockade_'"
            for (schema,) in self._databases.run(twin, ours).fetchall():
                self._databases.run(twin, f"DROP SCHEMA {schema} CASCADE")

    def undo(self, since):
        return self._command("undo", "--since", since.isoformat(), "--yes", check=False)

    def call(self, statement):
        """The reply of each twin."""
        return [self._call(statement, twin) for twin in TWINS]

    def _call(self, statement, twin):
        arguments = statement.arguments | ({"sql": statement.sql} if statement.sql else {})
        path = None
        if statement.tool == "export_query":
            self._exports += twin == TWINS[0]
            path = arguments["path"] = self._folder / "out" / f"{twin}-{self._exports}"
        result = self._session.call(statement.tool, database=self._databases.name(twin), **arguments)
        file = path.read_text() if path and path.exists() else None
        return Reply(result.failed, _neutral(result.text), _neutral(result.notice), file)
