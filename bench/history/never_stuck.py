"""Never stuck: whatever has happened, an ordinary write can be made, listed and undone."""

from history.episode import Broken, Episode
from history.event import PERSON, time_of
from history.mishaps import Mishaps
from history.world import MB
from promise.model import Call

MISHAPS = {"kill_in_a_call": 5, "kill_in_an_undo": 2, "full_disk": 6, "rename_project": 0.7, "damage_database": 1.5}


class NeverStuck(Episode):
    name = "never-stuck"

    def history_settings(self):
        self._settings = self.random.choice([{}, {}, {}, {"max_bytes": MB // 4}, {"max_bytes": MB, "full": "drop"}])
        return self._settings

    def play(self):
        mishaps = Mishaps(self)
        while self.steps < self.steps_wanted:
            for _ in range(self.random.randint(25, 65)):
                self.anyone_moves(persons_share=0.2)
            if self.random.random() < 0.4:
                self.undo("--since", self.random.choice(self.events).since)
            for _ in range(self.random.randint(1, 2)):
                mishaps.happen(MISHAPS)
            self._probe()
        if self.random.random() < 0.3 and not self.unlisted and (done := self.stockade("doctor")).returncode:
            raise Broken("`doctor` fails a history that works", done.stdout[:2000])

    def _probe(self):
        """The call that first meets a damaged database may be refused, if it says so. The next one may not."""
        try:
            self._work_as_usual()
        except Broken as broken:
            if not self.unlisted or "is damaged" not in str(broken):
                raise
            self.tally["never stuck: refusals that reported a damaged database"] += 1
            self.unlisted = len(self.events)  # what went into the damaged database is set aside with it
            self._work_as_usual()

    def _work_as_usual(self):
        name = f"ordinary{self.pick.number()}"
        write = self.call(Call("write_file", {"path": name, "content": "ordinary\n"}))
        if write.failed or ("path", name) not in write.keys:
            raise Broken("an ordinary write failed", self.reply.blocks)
        changes = self.changes(may_be_damaged=False)
        if not write.ids_in(changes):
            raise Broken("an ordinary write is not listed")
        if not self._settings:
            self._require_records(changes)
        done = self.undo()
        if done.returncode or self.state.values != write.before.values:
            raise Broken("an ordinary write was not undone", (done.stdout + done.stderr)[-1000:])
        if self.state.leftovers:
            raise Broken("something is left behind", self.state.leftovers)
        self.require_whole_repository()
        self.tally["never stuck: writes that were listed and undone"] += 1

    def _require_records(self, changes):
        """A call that was cut off may instead be rolled back, or recorded, by the recovery that follows it."""
        events = self.events[self.unlisted :]
        for number, event in enumerate(events):
            if event.tool in (PERSON, "recovery") or not event.keys or event.ids_in(changes):
                continue
            rest = events[number + 1 :]
            recovery = next((each for each in rest if each.tool == "recovery"), None)
            if not event.failed or not recovery:
                raise Broken("a change is not listed", event.tool, event.since, event.keys[:10])
            if any(event.start <= time_of(change) <= recovery.end for change in changes):
                continue
            changed_again = {key for each in rest[: rest.index(recovery)] for key in each.keys}
            keys = [key for key in event.keys if recovery.after.values.get(key) != event.before.values.get(key)]
            if keys := [key for key in keys if key not in changed_again]:
                raise Broken("a failed call changed something and is not listed", event.tool, event.since, keys[:10])
