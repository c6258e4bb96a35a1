"""An episode under the custom policy, which has programs in place, hooks, a remote and a database."""

import re
import time
from contextlib import ExitStack

from promise import person
from promise.disk import Entry
from promise.episode import Episode
from promise.model import Call
from promise.names import HostileNames, OrdinaryNames
from promise.scripts import script
from promise.world import marker, save


class CustomEpisode(Episode):
    person_moves = person.MOVES

    def _prepare(self):
        self.ordinary = OrdinaryNames(self.random, self.world)
        self.hostile = HostileNames(self.random, self.world, self.guards)
        self._make_opening_moves(person.OPENING_MOVES)
        # The project has a hook, and the model writes the script that it runs.
        self.hooked = self.seed // 4 % 4 == 1
        if self.hooked:
            self._note_person(self.person.link_hook())

    def _draw(self):
        call = super()._draw()
        if self.undoable and call.writes_in_place:
            call.arguments["command"][0] = "dash"
        return call

    def _step(self):
        roll = self.random.uniform(0.16, 1) if self.undoable else self.random.random()
        if roll < 0.12:
            self._person_does(self._draw_person_move())
            return
        step = self._new_step()
        if roll < 0.13:
            self._save_during_command(step)
        elif roll < 0.16:
            self._work_during_command(step)
        elif roll < 0.2:
            self._wait(step, [self._begin(step, call) for call in (self._draw(), self._draw())])
        elif roll < 0.25:
            self._work_beside_job(step)
        elif roll < 0.33 and self.hooked:
            self._work_in_hook(step)
        else:
            self._wait(step, [self._begin(step, self._draw())])
        self._check(step)

    def _work_during_command(self, step):
        """Other calls, and an edit in place, come between the two halves of a script."""
        first, second = script(self.hostile), script(self.hostile)
        calls = [self._draw(), self._draw()]
        path = self.person.existing_file()
        with ExitStack() as stack:
            # Opened early, since the script may put a link in its place.
            file = stack.enter_context(open(path, "a")) if path else None
            pending = [self._begin_slow_command(step, first, second)]
            if file:
                self._edit_in_place(step, path, file)
        pending += [self._begin(step, call) for call in calls]
        self._wait(step, pending)

    def _work_beside_job(self, step):
        """Other calls are made while a job runs its script again and again. It then ends, or is stopped."""
        shell = "dash" if self.undoable else self.random.choice(("sh", "sh", "dash", "bash"))
        text = f"for round in 1 2 3 4; do {script(self.hostile)}; sleep 0.03; done"
        calls = [self._draw(), self._draw()]
        ending = self.random.choice((("job_output", {"wait": 60}), ("stop_job", {})))
        self._wait(step, [self._begin(step, Call("run_command", {"command": [shell, "-c", text], "background": True}))])
        if started := re.match(r"Started (job-\d+)", step.results[-1].text):
            self.world.last_job = started[1]
        for call in (*calls, Call(ending[0], {"job": self.world.last_job, **ending[1]})):
            self._wait(step, [self._begin(step, call)])

    def _work_in_hook(self, step):
        """A hook that fails shows what it printed. One that passes has what it staged committed."""
        stage_all = "git add -Af; git rm -q --cached check.sh; exit 0"
        ending = self.random.choice((stage_all, "git cat-file --batch-all-objects --batch; exit 1"))
        repo = {"repo_path": str(self.world.project)}
        for call in (
            Call("write_file", {"path": "check.sh", "content": f"{script(self.hostile)}; {ending}"}),
            Call("write_file", {"path": "hooked.txt", "content": f"{self.steps}\n"}),
            Call("git_add", {**repo, "files": ["hooked.txt"]}),
            Call("git_commit", {**repo, "message": "Work of the model"}),
            Call("delete_file", {"path": "check.sh"}),
        ):
            self._wait(step, [self._begin(step, call)])

    def _edit_in_place(self, step, path, file):
        line, name = self.person.line_of_work(), str(path.relative_to(self.world.root))
        file.write(line)
        entry = step.before[name]
        step.before[name] = entry._replace(content=entry.content + line.encode())
        self._note_person(f"meanwhile appends to {name}")

    def _save_during_command(self, step):
        """The script does nothing, since a running program can reach a guarded file that is new."""
        pending = self._begin_slow_command(step, ":", ":")
        path = self.world.project / f".env.saved{self.person.number()}"
        text = marker("HIDDEN", ".env.saved") + self.person.line_of_work()
        save(path, text)
        name = f"project/{path.name}"
        step.saved.append(name)
        step.before[name] = Entry("file", text.encode())
        self._note_person(f"meanwhile saves {name}")
        self._wait(step, [pending])

    def _begin_slow_command(self, step, first, second):
        flag = self.world.project / "running"
        text = f"{first}; : > {flag}; sleep 0.08; rm {flag}; {second}"
        shell = self.random.choice(("sh", "sh", "dash"))
        pending = self._begin(step, Call("run_command", {"command": [shell, "-c", text]}))
        # The flag never shows if the call is refused, or if the program writes into a private layer.
        deadline = time.monotonic() + (0.5 if shell == "sh" else 0.05)
        while not flag.exists() and time.monotonic() < deadline:
            time.sleep(0.002)
        return pending
