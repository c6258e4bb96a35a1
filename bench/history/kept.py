"""Kept: with a small history, nothing of the person's is lost unless they have said yes since it was displaced.

Each round begins with any work of the person's. After that they only add files under new names and collect garbage,
so no later work of theirs stands in the way of the undo that ends the round.
"""

from history import agent
from history.episode import Broken, Episode
from history.event import PERSON
from history.state import blob_id
from history.world import MB

DESTRUCTIVE_MOVES = agent.MOVES | {
    "delete": 25, "write_large": 3, "swap_with_look_alike": 3, "sparse_file": 1, "delete_branch": 4, "unstash": 4,
    "restore": 3, "reset": 3,
}  # fmt: skip


def _holdings(state):
    """Contents, commits and stashes by their ids, wherever they are, and branches by their names."""
    branches = {name for name in state.names("ref") if name.startswith("refs/heads/")}
    return state.objects | branches | set(map(blob_id, state.files().values()))


class Kept(Episode):
    name = "kept"
    share_of_yes = 0.2

    def history_settings(self):
        most = self.random.choice([MB // 4, MB, 6 * MB])
        self.pick.sizes = {40: 4, most // 20: 3, min(most // 3, MB // 2): 2}
        return {"max_bytes": most}

    def play(self):
        self._belongings = {}  # each with a name for it
        self._claim(self.state, self.state.values)
        self._protect_from_here()
        while self.steps < self.steps_wanted:
            for _ in range(self.random.randint(4, 10)):
                self.person_moves()
            self._protect_from_here()
            for _ in range(self.random.randint(15, 45)):
                if self.random.random() < 0.1:
                    self.person_moves({"new_file": 4, "gc": 1})
                else:
                    self.agent_moves(DESTRUCTIVE_MOVES)
            if "person.gc" not in self.without:
                self.person_does("gc")
            self._get_everything_back()
            if self.random.random() < 0.15 and "forget" not in self.without:
                self._forget()

    def _claim(self, state, keys):
        """What the person has put there is theirs. A new mode does not make a content theirs."""
        for key in keys:
            kind, name = key
            value = state.values.get(key)
            if (
                value
                and kind == "path"
                and value.kind == "file"
                and b"person" in value.content[:7] + value.content[-14:]
            ):
                self._belongings[blob_id(value.content)] = f"the content of {name!a}"
            elif value and kind == "stash":
                self._belongings[name] = f"the stash {value!a}"
            elif value and kind == "ref" and name.startswith("refs/heads/"):
                self._belongings[name] = f"the branch {name!a}"
                if not self.events or value not in self.events[-1].before.objects:
                    self._belongings[value] = f"the commit on {name!a}"

    def _protect_from_here(self):
        self._first = len(self.events)
        self._protected = _holdings(self.state) & self._belongings.keys()

    def note(self, tool, start, failed=False):
        event = super().note(tool, start, failed)
        if tool == PERSON:
            self._claim(event.after, [key for key in event.keys if _has_new_content(event, key)])
            self._protected |= (_holdings(event.after) - _holdings(event.before)) & self._belongings.keys()
        return event

    def call(self, call):
        event = super().call(call)
        if "no longer keeps" in self.reply.notice:
            self.tally["full history: something was dropped"] += 1
        if any(self.answers) and all(self.answers):
            self._protect_from_here()
        return event

    def _get_everything_back(self):
        displaced = self._protected - _holdings(self.state)
        if not displaced:
            return
        since = self.events[self._first].since
        self.undo("--since", since)
        # A commit that replaced the person's stays if it has files that did not come back. It can be undone by itself.
        for change in self.changes() if displaced - _holdings(self.state) else ():
            if change["tool"] == "git_commit" and displaced - _holdings(self.state):
                self.tally["kept: commits that were undone by themselves"] += 1
                self.undo(change["id"])
        if lost := sorted(self._belongings[each] for each in displaced - _holdings(self.state)):
            raise Broken(f"{' '.join(lost[0].split()[:2])} cannot be had back", *lost[:10])
        if lost := sorted(self._belongings[each] for each in self._protected - _holdings(self.state)):
            raise Broken("the undo took away something of the person's", *lost[:10])
        self.require_whole_repository()
        for each in displaced:
            self.tally[f"kept: {self._belongings[each].split()[1]} had back"] += 1

    def _forget(self):
        self.steps += 1
        before = ["--before", self.random.choice(self.events).since] if self.random.random() < 0.7 else []
        start = self.events[-1].end
        done = self.stockade("forget", "--yes", *before)
        if done.returncode not in (0, 1) or "Traceback" in done.stderr:
            raise Broken("`forget` failed", done.stderr[-1000:])
        if keys := self.note("forget", start).keys:
            raise Broken("`forget` changed the project", keys[:10])


def _has_new_content(event, key):
    old, new = event.before.values.get(key), event.after.values.get(key)
    return key[0] != "path" or not old or not new or old.content != new.content
