"""What `stockade changes`, `undo` and `forget` share: finding the histories that are meant, and showing a change."""

import json
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from datetime import datetime

import click
from msgspec.structs import replace

from stockade.calls.text import encodable, one_line, some_of
from stockade.calls.tool import Failure
from stockade.cli import writes
from stockade.cli.common import UserError, as_user_errors, load_policy, say
from stockade.cli.writes import Writes
from stockade.guards.git_directories import top_of
from stockade.history import descriptions, notes
from stockade.history.recovery import history_worker, is_cut_off, policy_of, turn_for_changes
from stockade.history.steps import LANDING_JOURNAL, RECOVER, call_of
from stockade.history.undo.steps import LIST, Change, Line, Query
from stockade.monitor.sandboxes.launcher import Launcher
from stockade.monitor.sandboxes.pool import Pool
from stockade.postgres.history.records import count_lines
from stockade.registry import installation
from stockade_policy.loading.load import for_user, load
from stockade_policy.model import GB
from stockade_policy.paths import below, overlaps, within, within_any
from stockade_policy.policy import Policy

MAX_SHOWN = 10  # paths of one change, in a list of changes
MAX_STATEMENT = 400  # likewise, characters

_COLOURS = {"added": "green", "restore": "green", "deleted": "red", "remove": "red"}


@dataclass
class Source:
    """One history, and the worker that reads it."""

    launcher: Launcher
    pool: Pool
    found: descriptions.StoredHistory


@dataclass
class Histories:
    policy: Policy
    user: str | None
    folders: tuple[str, ...]
    sources: list[Source]
    open: Callable[[descriptions.StoredHistory], Awaitable[Source]]
    with_work_trees: bool = False
    by_path: bool = False
    dropped: int = 0
    writes: Writes = field(default_factory=Writes)
    gap: float = 0  # the time of the newest change that is no longer there

    async def changes(
        self, ids: Sequence[str] = (), since: datetime | None = None, most: int = -1, *, with_all_rows: bool = False
    ) -> list[tuple[Change, Source | None]]:
        """Newest first. A write to a database has no source, nor has a call that was only noted."""
        start = since.timestamp() if since else 0
        query = Query(self.folders, tuple(ids), start, most, self.with_work_trees, self.by_path)
        found: list[tuple[Change, Source | None]] = []
        self.dropped = 0
        for source in self.sources:
            async with turn_for_changes(source.launcher):
                listing = await source.pool.step(LIST, query)
            found += [(change, source) for change in listing.changes]
            for change in listing.changes if len(self.sources) > 1 else ():  # short paths would be ambiguous
                change.root = os.path.commonpath(
                    [*self.folders, *(each.launcher.policy.files.roots[0] for each in self.sources)]
                )
            self.dropped += listing.dropped
            about = source.found.about
            self.gap = max(self.gap, listing.gap, about.was_off if about.settings else time.time())
        found += [(change, None) for change in self._without_source(query, with_all_rows or bool(ids))]
        for wanted in ids:
            matching = {call_of(change.id) for change, _ in found if change.id.startswith(wanted)}
            if len(matching) != 1 or not wanted:
                problem = "Several changes have an id that starts with" if matching else "No change here has the id"
                raise Failure(f"{problem} '{wanted[:100]}'. `stockade changes` lists them.")
        found.sort(key=lambda pair: -pair[0].number)
        return found[:most] if most >= 0 else found

    def _is_here(self, note: notes.Note) -> bool:
        if note.user != self.user:
            return False
        identities = {identity for each in self.sources for identity in each.launcher.history.setup.identities}
        if any(overlaps(root, self.folders) for root in note.roots) or not identities.isdisjoint(note.identities):
            return True
        if self.policy.source and note.policy == self.policy.source:
            return True
        return bool(note.policy and not note.roots and within_any(note.policy, self.folders))

    def _without_source(self, query: Query, with_all_rows: bool) -> Iterator[Change]:
        def is_wanted(note: notes.Note) -> bool:
            return note.time >= query.since and (not query.ids or note.id.startswith(query.ids))

        self.writes = Writes() if self.by_path else writes.read(self.policy, self._is_here)
        problems = self.writes.problems
        noted = []
        try:
            noted = notes.read(self.policy)
        except Failure as failure:
            problems.append(str(failure))
        for problem in problems:
            click.echo(one_line(problem), err=True)
        self.gap = max(self.gap, time.time() if problems else self.writes.gap)
        for note in filter(is_wanted, filter(self._is_here, noted)):
            number = note.number or int(note.time * 10**9)
            yield Change(note.id, note.time, note.tool, note.label, number, not_undoable=note.why)
        numbers = sorted(number for number, entry in self.writes.entries.items() if is_wanted(entry.head.note))
        for number in numbers[-query.most :] if query.most > 0 else numbers:
            yield self.writes.change(number, whole=with_all_rows)

    def database_writes(self) -> list[Change]:
        return [change for change in self._without_source(Query(self.folders), False) if change.database]

    def policy_for_write(self, policy_file: str | None) -> Policy:
        """The one that was given, or else the one that the write was made under."""
        try:
            policy = self.policy if self.policy.source else _policy(policy_file, self.user)
        except UserError as mistake:
            raise Failure(mistake.message) from None
        return _roomy(policy)

    async def follow(self, source: Source) -> None:
        """Before it is used to change anything. The undo in another history may just have moved its folders."""
        found = source.found.under_present_names(self.folders)
        if found != source.found:
            await source.pool.retire()
            fresh = await self.open(found)
            source.launcher, source.pool, source.found = fresh.launcher, fresh.pool, found
        earlier = source.launcher.history.setup
        source.launcher.history.follow_replaced_roots()
        if source.launcher.history.setup != earlier:
            await source.pool.retire()

    def say_that_there_are_none(self) -> None:
        if not self.policy.history:
            say("The policy turns the history off (history: false).")
        say(f"No changes are recorded for {some_of(self.folders) or self.policy.source}.")
        self.name_other_users()

    def name_other_users(self) -> None:
        users = {
            about.user for _, about in descriptions.read_descriptions(descriptions.folders(self.policy)) if about.user
        } | self.writes.users
        if users and self.user not in users:
            say(f"These users have a history, which --user chooses: {some_of(sorted(users))}.")


def _policy(policy_file: str | None, user: str | None) -> Policy:
    if not policy_file:
        return load_policy(None)
    with as_user_errors():
        if user:
            return for_user(load(policy_file, installation(), shared=True), user, installation())
        return load(policy_file, installation())


def _roomy(policy: Policy) -> Policy:
    """A listing or a patch can be far larger than a reply to a model."""
    limits = replace(policy.document.limits, media_bytes=GB, memory=max(policy.document.limits.memory, 4 * GB))
    return replace(policy, document=replace(policy.document, limits=limits))


def _granted(policy: Policy) -> tuple[str, ...]:
    """With what its wrapped servers may write."""
    of_servers = (root for files in policy.server_files.values() for root in files.write_roots)
    return tuple(dict.fromkeys([*policy.files.roots, *of_servers]))


def _stored_for(policy: Policy, folders: tuple[str, ...]) -> Iterator[descriptions.StoredHistory]:
    """Also those that know these folders by an earlier name."""
    for stored in descriptions.read_descriptions(descriptions.folders(policy)):
        found = stored.under_present_names(folders)
        if any(overlaps(root, folders) for root in found.about.files.write_roots):
            yield found


async def _is_usable(source: Source) -> bool:
    """It says so if the history is of another folder that had the same name."""
    found = source.found
    if not found.is_in_place and await is_cut_off(found.folder):
        async with source.launcher.locks.hold(source.launcher.change_turn):
            recovered = await source.pool.step(RECOVER, None)
        for sentence in recovered.said:
            click.echo(one_line(sentence), err=True)
        if recovered.is_elsewhere:
            roots = one_line(some_of(found.about.files.write_roots))
            advice = f"Run `stockade changes` where it is now. If it has gone, remove {found.folder}/{LANDING_JOURNAL}."
            click.echo(
                f"A change was cut off in a folder that has left {roots}, so its history is left out. {advice}",
                err=True,
            )
            return False
    if names := one_line(some_of(found.replaced_roots)):
        click.echo(f"This includes the history of an earlier folder that was also called {names}.", err=True)
    return True


@asynccontextmanager
async def histories(
    policy_file: str | None, user: str | None, *, of_all_users: bool = False, will_undo: bool = False
) -> AsyncIterator[Histories]:
    policy = _policy(policy_file, user)
    folders = _granted(policy) if policy_file else (top_of(os.getcwd()) or os.getcwd(),)
    roomy = _roomy(policy)
    sources = []
    await Launcher(policy).unlanded.land(folders)
    stored = [found for found in _stored_for(policy, folders) if of_all_users or found.about.user == user]
    will_undo_in_each = will_undo and len(stored) == 1
    async with AsyncExitStack() as stack:

        async def open_source(found: descriptions.StoredHistory) -> Source:
            launcher = Launcher(policy_of(roomy, found.about), history=found)
            stack.callback(launcher.history.close)
            pool = await stack.enter_async_context(history_worker(launcher, will_undo=will_undo_in_each))
            return Source(launcher, pool, found)

        for found in stored:
            if await _is_usable(source := await open_source(found)):
                sources.append(source)
        yield Histories(policy, user, folders, sources, open_source, with_work_trees=not policy_file)


def shown(path: str, root: str) -> str:
    return one_line(encodable(below(path, root) or "." if root and within(path, root) else path))


def show_paths(lines: Sequence[Line], root: str, most: int | None = None, more: int = 0) -> None:
    for line in lines[:most]:
        text = shown(line.path, root)
        if line.to:
            text += f" -> {shown(line.to, root)}"
        if line.files is not None:
            text += f"/ ({line.files} {'file' if line.files == 1 else 'files'})"
        say(f"    {line.action:<8} {text}", _COLOURS.get(line.action))
    if more := more + len(lines) - len(lines[:most]):
        say(f"    and {more} more")


def show_git(lines: Iterable[str]) -> None:
    for line in lines:
        say(one_line(encodable(f"    git      {line}")), "cyan")


def show_rows(label: str, lines: Iterable[str], colour: str = "magenta") -> None:
    for line in lines:
        say(one_line(f"    {label:<8} {line}"), colour)


def show_write(change: Change, *, whole: bool) -> None:
    statement = change.statement
    if len(statement) > MAX_STATEMENT and not whole:
        statement = f"{statement[: MAX_STATEMENT // 2]} ... {statement[-MAX_STATEMENT // 2 :]}"
    show_rows("sql", filter(None, [statement]), "cyan")
    if whole and change.parameters:
        show_rows("params", [json.dumps(change.parameters, ensure_ascii=False)], "cyan")
    show_rows("table", count_lines(change.tables))
    show_rows("row", change.rows)
    if change.more_rows:
        say(f"    and {change.more_rows} more")
    show_rows("stays", change.staying, "yellow")


def heading(change: Change) -> str:
    call = f"{change.tool} {some_of(change.undoes, 3) or change.database or change.label[:100]}".strip()
    undone = f"  (undone by {change.undone_by})" if change.undone_by else ""
    return one_line(f"{change.id}  {datetime.fromtimestamp(change.time):%Y-%m-%d %H:%M:%S}  {call}{undone}")


def show(change: Change, *, whole: bool = False) -> None:
    say(heading(change), "yellow")
    show_paths(change.paths, change.root, None if whole else MAX_SHOWN, change.more_paths)
    show_git(change.git)
    show_write(change, whole=whole)
    if change.not_kept:
        say(f"    no longer kept: {some_of(shown(path, change.root) for path in change.not_kept)}", "red")
    if change.not_undoable:
        say(one_line(f"    not undoable: {change.not_undoable}"), "red")
