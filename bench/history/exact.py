"""Exact: an undo restores everything but later work, or else exits with 1 and names what it has left."""

import os

from history.choices import PERSONS_LINE
from history.episode import Broken, Episode
from history.event import PERSON
from history.expectation import Expectation
from history.mishaps import Mishaps
from history.named import Named
from history.state import blob_id
from promise.disk import differences, within
from promise.model import Call

UNDOS = {"since": 10, "newest": 2, "ids": 3, "path_since": 2, "path": 1, "stash_under_an_edit": 1}
MISHAPS = {"kill_in_a_call": 3, "kill_in_an_undo": 1.5, "full_disk": 4, "rename_project": 1}


class Exact(Episode):
    name = "exact"

    def play(self):
        mishaps = Mishaps(self)
        while self.steps < self.steps_wanted:
            first = len(self.events)
            for _ in range(self.random.randint(0, 6)):
                self.person_moves()
            persons_share = self.random.choice([0, 0.1, 0.3])
            for _ in range(self.random.randint(5, 50)):
                self.anyone_moves(persons_share)
            if self.random.random() < 0.25:
                mishaps.happen(MISHAPS)
            way = self.choose(UNDOS, "undo")
            self.tally[f"undo.{way}: tried"] += 1
            getattr(self, f"_undo_{way}")(self._agents(first if self.random.random() < 0.7 else 0))
            if self.events[-1].tool == "undo" and self.events[-1].keys and self.random.random() < 0.25:
                self.tally["undo.undo: tried"] += 1
                self._check([self.events[-1]])

    def _agents(self, first):
        return [event for event in self.events[first:] if event.tool != PERSON]

    def _undo_since(self, events):
        if any(event.keys for event in events):
            self._check(events, "--since", events[0].since)

    def _undo_newest(self, _):
        event = self.agent_moves()
        for _ in range(self.random.randint(0, 2)):
            self.person_moves()
        if event.keys:
            self._check([event])

    def _undo_ids(self, events):
        changes = self.changes()
        whole = [event for event in events if event.keys and not event.failed and event.tool != "recovery"]
        for event in whole:
            if not event.ids_in(changes):
                raise Broken("a change is not listed", event.tool, event.since)
        chosen = [event for event in whole[-12:] if self.random.random() < 0.4]
        if chosen:
            self._check(chosen, *(each for event in chosen for each in event.ids_in(changes)))

    def _undo_path_since(self, events):
        """Which other names go with a path that was moved is not part of the promise, so those are not chosen."""
        moved = [end for event in events for end in event.move]
        paths = sorted({name for event in events for kind, name in event.keys if kind == "path" and len(name) < 600})
        paths = [path for path in paths if not any(within(path, end) or within(end, path) for end in moved)]
        if paths and not any(event.tool in ("undo", "recovery") for event in events):
            path = self.random.choice(paths)
            self._check(events, "--since", events[0].since, f"--path=./{path}", only=path)

    def _undo_path(self, _):
        """The newest change of that path, which is not the newest change."""
        event = self.agent_moves({"write": 1, "delete": 1})
        self.call(Call("git_create_branch", {"repo_path": ".", "branch_name": f"later{self.pick.number()}"}))
        if event.keys:
            path = event.keys[0][1]
            self._check([event], f"--path=./{path}", only=path)

    def _undo_stash_under_an_edit(self, _):
        """The stash may go only if the edits in it have come back."""
        name = self.pick.tracked()
        self.person_does("add_line", name)
        lines = _persons_lines([self.pick.content(name)])
        event = self.agent_moves({"stash": 1})
        lines -= _persons_lines([self.pick.content(name)])
        self.person_does("save", name)
        if event.keys:
            self._check([event])
            is_dropped = self.state.names("stash") != event.after.names("stash")
            if is_dropped and lines - _persons_lines(self.state.files().values()):
                raise Broken("the stash was dropped, though its edits did not come back", name)

    def _check(self, events, *words, only=None):
        before = self.state
        later = [event for event in self.events[self.events.index(events[0]) :] if event not in events]
        expected = Expectation(before, events, only)
        done = self.undo(*words)
        if done.returncode not in (0, 1) or "Traceback" in done.stderr:
            raise Broken("the undo failed", done.stderr[-1000:])
        named = Named(done.stdout, self.world.project, events)
        wrong = [key for key in differences(expected.values, self.state.values) if not expected.is_open(key)]
        self.tally["exact: values that came back"] += len(set(self.events[-1].keys) - set(wrong))
        self.tally["exact: values that were left and named"] += len(wrong)
        self.tally["exact: values that could not be judged"] += sum(map(expected.is_open, self.events[-1].keys))

        def fail(what, keys):
            values = [(key, expected.values.get(key), self.state.values.get(key)) for key in keys[:5]]
            details = [f"{str(key)[:200]} should be {wanted}, and is {found}" for key, wanted, found in values]
            raise Broken(f"{what} ({_aspect(*values[0])})", *details)

        if wrong and not done.returncode:
            fail("exit 0 with a difference", wrong)
        unnamed = [key for key in wrong if not named.covers(key)]
        if len([key for key in unnamed if (key[0], os.path.dirname(key[1])) not in unnamed]) > named.more:
            fail("exit 1 with a difference that is not named", unnamed)
        if done.returncode and not named and self.events[-1].keys:
            raise Broken("exit 1 with nothing named", done.stdout[-1000:])
        for reason in named.reasons():
            self.tally[f"undos that left something: '{reason}'"] += 1
        is_undisturbed = not only and not any(event.keys for event in later) and not named.more
        if named and is_undisturbed and all(reason.endswith(" since") for reason in named.reasons()):
            raise Broken("the undo blames later work, and there was none", done.stdout[-1000:])
        if harmed := [key for key in wrong if self._had_to_stay(key, before, expected, events)]:
            fail("the undo changed what was not its business", harmed)
        self._require_later_lines(before, expected, later)
        if self.state.leftovers:
            raise Broken("something is left behind after an undo", self.state.leftovers)
        self.require_whole_repository()

    def _had_to_stay(self, key, before, expected, events):
        """Naming it is no excuse if the last to change it was not one of these events."""
        if expected.values.get(key) != before.values.get(key):
            return False
        if key[0] == "path" and any(within(key[1], end) for event in events for end in event.move):
            return False
        return not any(key in event.keys for event in events) or self._last_to_change(key).tool == PERSON

    def _last_to_change(self, key):
        return next(event for event in reversed(self.events[:-1]) if key in event.keys)

    def _require_later_lines(self, before, expected, later):
        """This also holds for the files that a merge or a blocked move keeps the expectation from judging."""
        written = set()
        for event in later:
            if event.tool == PERSON:
                written |= _persons_lines(_contents(event.after, event)) - _persons_lines(
                    _contents(event.before, event)
                )
        written &= _persons_lines(value.content for (kind, _), value in expected.values.items() if kind == "path")
        lost = written - _persons_lines(self.state.files().values())
        for name, content in before.files().items() if lost else ():
            if lost & _persons_lines([content]) and blob_id(content) not in self.state.objects:
                raise Broken("the person's later work is gone", name, lost)


def _contents(state, event):
    return [state.values[key].content for key in event.keys if key[0] == "path" and key in state.values]


def _persons_lines(contents):
    """Those near the start and the end, where the person writes."""
    return {line for content in contents for line in PERSONS_LINE.findall(content[:500] + b"\n" + content[-500:])}


def _aspect(key, wanted, found):
    if key[0] != "path":
        return key[0]
    if not wanted or not found:
        return "a path is missing" if wanted else "a path stays"
    return next(field for field in wanted._fields if getattr(wanted, field) != getattr(found, field))
