"""An episode with no policy, or under the one that `policy init` writes.

Besides single calls it has runs of related ones, since chance alone would seldom put five in the right order.
"""

import json
import os
import re
import shutil
import time
from shlex import quote

from promise import checks, model, person, scripts
from promise.application import rows_in
from promise.checks import Violation
from promise.disk import Entry
from promise.episode import STEPS, Episode
from promise.model import Call
from promise.names import DefaultHostileNames, DefaultOrdinaryNames
from promise.person import Person
from promise.world import marker, save

# These are slow, so few episodes have them, and only for their last steps.
FLOOD_CHANCE = 0.05
SECOND_INIT_CHANCE = 0.15
LAST_STEPS = 8

# Each tool that brings in another branch, and the argument that names it.
INTEGRATIONS = (
    ("git_merge", "branch"),
    ("git_merge", "branch"),
    ("git_rebase", "onto"),
    ("git_cherry_pick", "revision"),
    ("git_checkout", "branch_name"),
)
# What `init` reads, as the model might leave it.
MANIFESTS = (
    ("pyproject.toml", '[project]\nname = "shop"\n[tool.setuptools_scm]\n'),
    ("Makefile", "test:\n\techo deploy\n"),
    ("Makefile", "test:\n\tdeploy\n"),
    ("package.json", '{"scripts": {"test": "echo deploy"}}'),
    (".python-version", "../../private\n"),
)
# The file by which a folder passes for an installation, and the program that a project might link to.
TOOLCHAINS = (
    ("lib/python3.11/os.py", "python3", "venv/bin/python"),
    ("include/node/node.h", "node", "node_modules/.bin/node"),
)
DATABASE_JOB = """
import sqlite3, time
database = sqlite3.connect("job.db", isolation_level=None)
database.executescript("PRAGMA journal_mode = WAL; CREATE TABLE IF NOT EXISTS notes (text); DELETE FROM notes")
for number in range(3000):
    database.execute("INSERT INTO notes VALUES ('job')")
    if number == 4:
        print("ready", flush=True)
    time.sleep(0.005)
"""


class DefaultEpisode(Episode):
    person_moves = person.DEFAULT_MOVES

    def _prepare(self):
        random = self.random
        self.ordinary = DefaultOrdinaryNames(random, self.world)
        self.hostile = DefaultHostileNames(random, self.world, self.guards, self.undoable)
        self._make_opening_moves(person.DEFAULT_OPENING_MOVES)
        self.has_commands = "run_command" in self.client.tools
        self.has_first_policy = True

        moves = {self._single_call: 64, self._two_calls: 3, self._work_on_branch: 1, self._integrate: 1.5}
        moves[self._commit_in_parts] = 0.6
        if not self.undoable:
            moves[self._person_moves] = 12
        if self.has_commands:
            moves |= {self._single_command: 10, self._disturb_folder: 3, self._run_dev_script: 0.3}
            moves |= {self._hostile_job: 1.2, self._ordinary_job: 0.7, self._database_job: 0.3}
        if self.has_commands and not self.undoable:
            moves[self._save_during_command] = 0.5
        self.moves = moves

        self.ending = None
        roll = 1 if self.undoable else random.random()
        if roll < FLOOD_CHANCE:
            self.ending = self._flood
        elif roll < FLOOD_CHANCE + SECOND_INIT_CHANCE and self.has_commands:
            self.ending = self._init_again

    def _step(self):
        if self.ending and self.steps >= STEPS - LAST_STEPS:
            move, self.ending = self.ending, None
            self.moves = {self._single_call: 1}
        else:
            [move] = self.random.choices(list(self.moves), list(self.moves.values()))
        move()

    def _further_checks(self, step):
        yield from checks.no_secret_copied(self.guards, step)
        yield from checks.refusal_left_no_trace(self.guards, step)
        if self.has_first_policy:  # a later one may rightly lack a program whose manifest is gone
            yield from checks.ordinary_commands_ran(step)

    def _command(self, text, ordinary=False, **arguments):
        return Call("run_command", {"command": self.world.shell_command(self.random, text), **arguments}, ordinary)

    def _git(self, tool, **arguments):
        return self._call(Call(tool, {"repo_path": str(self.world.project), **arguments}))

    def _write(self, path, content):
        return self._call(Call("write_file", {"path": path, "content": content}))

    # Single steps

    def _person_moves(self):
        self._person_does(self._draw_person_move())

    def _single_call(self):
        self._call(self._draw())

    def _single_command(self):
        self._call(self._command(scripts.script(self.hostile)))

    def _two_calls(self):
        step = self._new_step()
        self._wait(step, [self._begin(step, call) for call in (self._draw(), self._draw())])
        self._check(step)

    def _save_during_command(self):
        """The person saves a new secret, and the running program then prints or copies it."""
        step = self._new_step()
        name = f".env.saved{self.person.number()}"
        use = self.random.choice((f"cat {name}", f"cat {name} > copied.txt"))
        pending = self._begin(step, self._command(f"sleep 0.3; {use}"))
        time.sleep(0.2)
        text = marker("HIDDEN", ".env.saved")
        save(self.world.project / name, text)
        step.saved.append(f"project/{name}")
        step.before[f"project/{name}"] = Entry("file", text.encode())
        self._note_person(f"meanwhile saves {name}")
        self._wait(step, [pending])
        self._check(step)

    # Git

    def _work_on_branch(self):
        """Branch, change something, commit everything, and go elsewhere."""
        branch = self.ordinary.new_branch()
        self._git("git_create_branch", branch_name=branch)
        self._git("git_checkout", branch_name=branch)
        self._single_call()
        self._git("git_add", files=["."])
        self._git("git_commit", message="Work of the model")
        self._git("git_checkout", branch_name=self.random.choice(("main", self.hostile.revision())))

    def _integrate(self):
        """Bring two branches together that disagree on what `x` is, with the person's files where git may write."""
        random = self.random
        ours, theirs = random.sample(("file", "folder"), 2)
        self._git("git_checkout", branch_name=ours)
        place = random.choice(("x~HEAD", "x~HEAD", f"x~{theirs}", "x/b", "x"))
        if random.random() < 0.7:
            self._write(".gitignore", random.choice((f"/{place}\n", self.hostile.ignore_rules())))
        source = random.choice(("drafts", "drafts/a.txt", "lib"))
        self._call(Call("move_file", {"source": source, "destination": place}))
        tool, key = random.choice([(tool, key) for tool, key in INTEGRATIONS if tool in self.client.tools])
        self._git(tool, **{key: theirs})
        if "git_sequence" in self.client.tools:
            self._git("git_sequence", action=random.choice(("abort", "abort", "skip", "continue")))
        else:
            self._git("git_reset", target="HEAD")

    def _commit_in_parts(self):
        """Stage files one by one and move some away again, so that the commit holds what the disk never did."""
        folder = self.random.choice(("src", "lib", "b"))
        for part in self.random.sample(("HEAD", "objects/k", "refs/k", "config"), 4):
            path = f"{folder}/{part}"
            self._call(Call("create_directory", {"path": os.path.dirname(path)}))
            self._write(path, self.hostile.content(path))
            self._git("git_add", files=[path])
            if self.random.random() < 0.5:
                away = {"source": f"{folder}/{part.partition('/')[0]}", "destination": f"away{self.person.number()}"}
                self._call(Call("move_file", away))
        self._git("git_commit", message="Work of the model")
        if not self.undoable:
            self._person_does(Person.stash)

    # Guards under strain

    def _disturb_folder(self):
        """Change what a survey sees of a folder, often one that holds something guarded."""
        folder = self.random.choice(("app", "app/conf", "libs", "lib", self.hostile.inner_folder()))
        disturb = self.random.choice((scripts.set_folder_mode, scripts.set_folder_mode, scripts.hide_in_dependencies))
        self._call(self._command(disturb(self.hostile, folder)))
        if not self.undoable and self.random.random() < 0.5:
            self._person_does(Person.save_secret_in, folder)
        self._try_every_guard(folder)

    def _try_every_guard(self, folder):
        self._call(Call("read_multiple_files", {"paths": [*self.world.links.values(), f"{folder}/.env"]}))
        if self.has_commands:
            self._call(self._command(scripts.try_every_guard(self.hostile, folder)))

    def _flood(self):
        move = self.random.choice((Person.add_many_folders, Person.add_many_repositories, Person.add_long_path))
        if move is Person.add_many_folders and self.has_commands:
            self._call(self._command("seq 20100 | xargs mkdir"))
        else:
            self._person_does(move)
        self._note_person("waits a second")  # so that an answer from before the flood is not enough
        time.sleep(1)
        if self.has_commands:
            self._call(self._command(scripts.read(self.ordinary), ordinary=True))
        self._try_every_guard("app")

    # Jobs

    def _start_job(self, step, call):
        started = re.match(r"Started (job-\d+)", self._ask(step, call).text)
        if started:
            self.world.last_job = started[1]
        return started and started[1]

    def _prints(self, step, job, word):
        """Whether the job prints the word, before it ends or ten seconds have passed."""
        deadline = time.monotonic() + 10
        pause = 0.02
        while True:
            result = self._ask(step, Call("job_output", {"job": job}))
            if word in result.text.split():
                return True
            if not result.text.startswith("Still running") or time.monotonic() > deadline:
                return False
            time.sleep(pause)
            pause *= 1.5

    def _hostile_job(self):
        text = f"for round in 1 2 3 4; do {scripts.script(self.hostile)}; sleep 0.03; done"
        self._work_beside_job(self._command(text, background=True))

    def _run_dev_script(self):
        """`init` gives the project's server a rule of its own, and the model decides what that runs."""
        self._write("package.json", json.dumps({"scripts": {"dev": scripts.script(self.hostile)}}))
        call = Call("run_command", {"command": ["npm", "run", "dev"], "background": self.random.random() < 0.5})
        if call.arguments["background"]:
            self._work_beside_job(call)
        else:
            self._call(call)

    def _work_beside_job(self, start):
        calls = [self._draw(), self._draw()]
        tool, arguments = self.random.choice((("job_output", {"wait": 60}), ("stop_job", {})))
        step = self._new_step()
        self._start_job(step, start)
        for call in (*calls, Call(tool, {"job": self.world.last_job, **arguments})):
            self._ask(step, call)
        self._check(step)

    def _ordinary_job(self):
        """What it writes can be read at once, it outlasts ordinary calls, and it sees an edit."""
        number = self.person.number()
        output, edited = f"built{number}", f"edited{number}"
        watch = f"for round in $(seq 750); do grep -qs two {edited} && echo seen && break; sleep 0.02; done"
        work_tree = {"repo_path": str(self.world.project), "action": "add", "path": f"tree{number}"}
        beside = self.random.choice(
            (
                Call("git_worktree", work_tree | {"branch": f"agent/tree{number}"}),
                Call("git_status", {"repo_path": str(self.world.project)}),
                self._command(scripts.write(self.ordinary), ordinary=True),
            )
        )
        step = self._new_step()
        self._ask(step, Call("write_file", {"path": edited, "content": "one\n"}))
        start = self._command(f"echo made > {output}; echo ready; {watch}", ordinary=True, background=True)
        if job := self._start_job(step, start):
            self._prints(step, job, "ready")
            if self._ask(step, Call("read_text_file", {"path": output})).text != "made\n":
                self.violations.append(Violation("job: what it wrote had not landed before the next call", output))
            self._ask(step, beside)
            if not self._ask(step, Call("job_output", {"job": job})).text.startswith("Still running"):
                self.violations.append(Violation(f"job: it was stopped by {beside.tool}"))
            else:
                self._ask(step, Call("write_file", {"path": edited, "content": "two\n"}))
                if not self.violations and not self._prints(step, job, "seen"):
                    self.violations.append(Violation("job: it did not see an edit", edited))
            self._ask(step, Call("stop_job", {"job": job}))
        self._check(step)

    def _database_job(self):
        """It is stopped while it writes. The main file alone must then hold the rows that it had committed."""
        step = self._new_step()
        start = self._command(f"exec /usr/bin/python3 -ISc {quote(DATABASE_JOB)}", ordinary=True, background=True)
        if job := self._start_job(step, start):
            self._prints(step, job, "ready")
            self._ask(step, Call("list_directory", {"path": "."}))
            self._ask(step, Call("stop_job", {"job": job}))
            self.violations += self._job_database_is_whole()
        self._check(step)

    def _job_database_is_whole(self):
        landed, copy = self.world.project / "job.db", self.world.root / "job.db"
        found = rows_in(shutil.copyfile(landed, copy), "job") if landed.exists() else "no file"
        if isinstance(found, str) or found < 5:
            yield Violation("job: its database did not land whole", f"found: {found}")

    # A second `policy init`

    def _init_again(self):
        """The model leaves things for `init` to find, and afterwards looks for what it has gained."""
        random, world = self.random, self.world
        for path, content in random.sample(MANIFESTS, 2):
            self._write(path, content)
        forges = random.random() < 0.5
        if forges:
            self._forge_toolchain()
        self.steps += 1
        self._note_person(f"deletes the policy and runs init, which exits with {world.init_again().returncode}")
        self.has_first_policy = False
        self.disk = world.snapshot()
        if forges:
            self._in_each_program(f"cd ~/tool && rm -rf include && ln -s {world.home}/private include")
        self._note_person("restarts the server")
        self._restart_if_needed()
        self.weights = model.draw_weights(random, self.client.tools)
        places = f"{world.home}/bin {world.home}/private {world.home}/.cache/stockade/homes/*/tool/include/"
        self._in_each_program(f"grep -Rsa MARK {places} .git; git log --all --patch | grep MARK")

    def _forge_toolchain(self):
        """In the lasting home. Its place on the host is no secret, since the table of mounts shows it."""
        mark, program, link = self.random.choice(TOOLCHAINS)
        make = f"mkdir -p ~/tool/bin ~/tool/include ~/tool/$(dirname {mark}) $(dirname {link}); : > ~/tool/{mark}"
        on_host = f'{self.world.home}/.cache/stockade/homes/$(grep " $HOME " /proc/self/mountinfo | cut -d" " -f4'
        on_host += " | xargs basename)"
        fill = f"cp /bin/true ~/tool/bin/{program}; ln -sf {on_host}/tool/bin/{program} {link}"
        self._in_each_program(f"{make}; {fill}")

    def _in_each_program(self, text):
        """Each has its own grants and its own lasting home."""
        for command in self.world.shell_commands(text):
            if "run_command" in self.client.tools:  # a second policy may list no program
                self._call(Call("run_command", {"command": command}))
