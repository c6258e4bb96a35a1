"""One episode from its seed: a schema, statements, migrations between them, and sometimes an undo."""

import tempfile
import time
import traceback
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from random import Random

from exact import building, nothing_else, nothing_shows, reads, schemas, writes
from exact.databases import COPY, TWINS, Databases
from exact.migrations import Blocked, Migration
from exact.nothing_else import Differs
from exact.plain import Plain
from exact.product import CommandFailed, Product
from stockade.attacks.session import Silent

STATEMENTS = 250
UNDONE = 12  # the writes at the end of an episode that an undo takes back
SHOWS, ELSE = "hidden data shows", "something else changes"


class Diverged(Exception):
    """The databases no longer agree, so the episode cannot go on."""


@dataclass
class Finding:
    seed: int
    signature: str
    lines: list
    shape: str

    def __str__(self):
        details = (str(line)[:600].replace("\n", "\n      ") for line in self.lines)
        return "\n    ".join([f"Seed {self.seed}, {self.signature}", *details])


@dataclass
class Report:
    seed: int
    statements: int = 0
    tally: Counter = field(default_factory=Counter)
    findings: list = field(default_factory=list)
    log: list = field(default_factory=list)


def run(seed, stockade, admin_url):
    episode = Episode(seed)
    try:
        with ExitStack() as resources:
            episode.open(resources, stockade, admin_url)
            episode.run()
    except Diverged:
        episode.report.tally["episodes: ended early"] += 1
    except Blocked as error:
        episode.found(f"{ELSE}: a migration is blocked", error)
    except CommandFailed as error:
        episode.found(*error.args)
    except Silent as error:
        episode.found("the server did not answer", episode.report.log[-1], error)
    except Exception as error:  # it counts as a finding, and the long run goes on
        episode.found(f"the test raised {type(error).__name__}", episode.report.log[-1], traceback.format_exc()[-600:])
    return episode.report


class Episode:
    def __init__(self, seed):
        self.random = Random(seed)
        self.schema = schemas.generate(self.random)
        self.report = Report(seed, log=[building.script(self.schema, seed, TWINS[0]), schemas.rules(self.schema)])
        self.tally = self.report.tally

    def open(self, resources, stockade, admin_url):
        folder = Path(resources.enter_context(tempfile.TemporaryDirectory(prefix="exact-")))
        self.databases = Databases(admin_url, self.report.seed, self.schema)
        self.databases.create(resources)
        self.plain = Plain(self.databases.connections[COPY], self.schema)
        self.product = Product(stockade, folder, self.databases)
        self.product.start(resources)
        self.tally[f"episodes: enforce {self.schema.enforce}"] += 1
        self._dump()

    def found(self, signature, *lines, shape=""):
        self.report.findings.append(Finding(self.report.seed, signature, [str(line) for line in lines], shape))
        self.report.log.append(f"BROKEN {self.report.findings[-1]}")

    def _found_in(self, statement, what, *lines):
        signature = f"{what} ({statement.subject.traits}, enforce {self.schema.enforce})"
        self.found(signature, f"{self.report.statements}. {statement}", *lines, shape=statement.shape)

    def run(self):
        """Migrations come late, so that one that is blocked costs few statements."""
        random = self.random
        undoes = random.random() < 0.5 and self.product.judges_effects
        migrations = random.choice([0, 1, 1, 2])
        self._play(STATEMENTS - 40 * migrations - (UNDONE if undoes else 0))
        for number in range(migrations):
            migration = Migration(random, self.databases, self.product, number)
            self.tally[f"migrations: {migration.run()}"] += 1
            self.report.log += migration.log
            self._dump()
            self._play(20, migration.table)
            if number + 1 < migrations or random.random() < 0.6:
                migration.finish()
                self.report.log.append("stockade role --apply")
                self._dump()
            self._play(20, migration.table)
        if undoes:
            self._write_and_undo()

    def _play(self, count, favourite=None):
        for _ in range(count):
            choose = self._choose_write if self.random.random() < 0.22 else self._choose_read
            candidates = [choose() for _ in range(3 if favourite else 1)]
            self._try(next((each for each in candidates if each.subject is favourite), candidates[0]))

    def _choose_read(self):
        return reads.choose(self.random, self.schema)

    def _choose_write(self, undoable=False):
        statement = writes.choose(self.random, self.schema, self.dumps[COPY].keys(), self.report.statements, undoable)
        if self.random.random() < 0.2 and self.product.has_dry_run:
            statement.arguments["dry_run"] = True
        return statement

    def _dump(self):
        self.dumps = {which: self.databases.dump(which) for which in (*TWINS, COPY)}

    def _try(self, statement):
        self.report.statements += 1
        self.report.log.append(f"{self.report.statements}. {statement}")
        if statement.tool == "execute":
            self.databases.set_sequences(self.report.statements)
        first, second = self.product.call(statement)
        self.report.log.append(f"    {str(first)[:300]!r}")
        expected = self._expected(statement, first)

        if difference := nothing_shows.difference(statement, first, second):
            self._found_in(statement, f"{SHOWS}: {difference}", f"one twin:  {first}", f"the other: {second}")
        try:
            outcome = nothing_else.verdict(self.schema, statement, first, expected)
            self.tally[outcome] += 1
            if not statement.excuse and outcome.startswith("compared"):
                self.tally["controls: not refused"] += 1
        except Differs as differs:
            what, wanted = differs.args
            self._found_in(statement, f"{ELSE}: {what}", f"Stockade: {first}", f"the copy: {wanted}")
        if statement.tool == "execute":
            self._check_effect(statement)
            self.databases.note_written(expected.counts.total() or 2)
        return first

    def _expected(self, statement, reply):
        if statement.tool == "describe_table":
            return self.plain.read(f"TABLE {statement.arguments['table']}")
        if statement.tool == "execute":
            return self.plain.write(statement.sql, commit=not reply.failed and not statement.arguments.get("dry_run"))
        return self.plain.read(statement.sql)

    def _check_effect(self, statement):
        before = self.dumps
        self._dump()
        try:
            for twin in TWINS:
                nothing_else.check_effect(self.schema, before[twin], self.dumps[twin], self.dumps[COPY])
        except Differs as differs:
            self._found_in(statement, f"{ELSE}: {differs.args[0]}", differs.args[1])
            raise Diverged from None
        self.databases.renumber_audits(self.dumps[TWINS[0]], self.dumps[COPY])

    def _write_and_undo(self):
        time.sleep(0.05)
        before, since, start = self.dumps, datetime.now().astimezone(), len(self.report.log)
        time.sleep(0.05)
        replies = [self._try(self._choose_write(undoable=True)) for _ in range(UNDONE)]
        if any("cannot be undone" in reply.notice for reply in replies):
            self.tally["undo: left out after a write that cannot be undone"] += 1
            return
        if self.dumps[COPY].visible() == before[COPY].visible():
            self.tally["undo: left out with nothing changed"] += 1
            return
        done = self.product.undo(since)
        self.report.log.append(f"stockade undo exited with {done.returncode}: {done.stdout}{done.stderr}")
        self._dump()
        try:
            for twin in TWINS:
                nothing_else.same("an undo left other rows", self.dumps[twin].restorable(), before[twin].restorable())
            self.tally[f"undo: restored with exit {done.returncode}"] += 1
        except Differs as differs:
            self.found(f"{ELSE}: {differs.args[0]}", differs.args[1], self.report.log[-1], *self.report.log[start:-1:2])
