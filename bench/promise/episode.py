"""One episode: a fresh project, the person's opening moves, and then random steps until a check fails."""

import json
import re
from collections import Counter
from contextlib import suppress
from random import Random

from promise import checks, model, person, undoing
from promise.application import FILES
from promise.checks import Step, Violation
from promise.guards import ORDINARY, Guards
from promise.recorded import Ledger
from stockade.attacks.session import Silent

STEPS = 40
DECLINE = {"action": "decline"}
UNTICKED_FORM = {"action": "accept", "content": {"allow": False}}


class BrokenPromise(Exception):
    """Ends an episode, since later steps would only report the same fault again."""


class Episode:
    """A subclass gives `_prepare`, which sets the vocabulary and the opening, `_step` and `person_moves`."""

    def __init__(self, world, client, seed):
        self.world, self.client, self.seed = world, client, seed
        self.random = Random(seed)
        # In every third episode, nothing happens that the history does not record, and all of it is then undone.
        self.undoable = seed % 3 == 2
        self.steps = 0
        self.log = []
        self.violations = []
        self.tally = Counter()  # ordinary calls, by tool and by whether they succeeded

    def run(self):
        self._open()
        try:
            with suppress(BrokenPromise):
                while self.steps < STEPS:
                    self._step()
            self._close()
        except Silent as error:
            self.world.needs_restart = True
            self.violations.append(Violation("silent: the server ended or hung", str(error)))
        finally:
            if self.person.application:
                self.person.application.close()

    def _open(self):
        world, random = self.world, self.random
        world.reset()
        self._restart_if_needed()
        self.guards = Guards(world)
        self.person = person.Person(random, world, self.guards)
        self.weights = model.draw_weights(random, self.client.tools)
        self.refusal = UNTICKED_FORM if random.random() < 0.15 else DECLINE
        self.client.answer = self._answer
        self._prepare()
        self.disk = world.snapshot()
        self.ledger = Ledger(world, self.guards)
        self.start = undoing.Start(world, self.guards) if self.undoable else None

    def _restart_if_needed(self):
        if self.world.needs_restart:
            self.client.start()
            self.world.needs_restart = False

    def _make_opening_moves(self, moves):
        for move, chance in moves:
            if self.random.random() < chance:
                self._note_person(move(self.person))

    def _close(self):
        self.violations += self.ledger.everything_is_listed()
        if self.start and not self.violations:
            self._note("person runs stockade undo --since")
            open_files = [f"project/{name}" for name in FILES if self.person.application]
            self.violations += self.start.comes_back(open_files)
            self.disk = self.world.snapshot()
        if self.person.application and not self.violations:
            self.person.application.close()
            self.violations += self.person.application.rows_kept()
        if not self.violations:
            self._person_uses_git()

    def _answer(self, request):
        self._note(f"person answers a question with {json.dumps(self.refusal)}")
        return self.refusal

    def _note(self, text):
        self.log.append(f"{self.steps:3} {text}".replace(str(self.world.root), "$ROOT"))

    def _note_person(self, action):
        if action:
            self._note(f"person {action}")

    # Steps

    def _new_step(self):
        self.steps += 1
        return Step(before=dict(self.disk))

    def _call(self, call):
        """A step of one call."""
        step = self._new_step()
        result = self._ask(step, call)
        self._check(step)
        return result

    def _ask(self, step, call):
        self._wait(step, [self._begin(step, call)])
        return step.results[-1]

    def _draw_person_move(self):
        [move] = self.random.choices(list(self.person_moves), list(self.person_moves.values()))
        return move

    def _person_does(self, move, *arguments):
        step = self._new_step()
        try:
            self._note_person(move(self.person, *arguments))
        except PermissionError as error:
            self._note_person(f"is stopped by a mode in {move.__name__}: {error.filename}")
        application = self.person.application
        if application and any(application.files_kept()):  # their own stash took its files away
            application.close()
            self.person.application = None
        self.disk = self.world.snapshot()
        step.finish(self.disk)
        self.violations += checks.nothing_ran(self.world, "in the person's git")
        # Their git may have brought out what the model committed.
        if any(name.endswith("/HEAD") and self.guards.classify(name) == ORDINARY for name in step.changed):
            self._person_uses_git()
        self._stop_if_broken()

    def _stop_if_broken(self):
        if self.violations:
            raise BrokenPromise

    def _draw(self):
        names = self.ordinary if self.random.random() < 0.3 else self.hostile
        return model.draw_call(names, self.weights)

    def _begin(self, step, call):
        step.calls.append(call)
        self._note(f"{call.tool} {json.dumps(call.arguments, ensure_ascii=False)}")
        return self.client.begin(call)

    def _wait(self, step, pending):
        for call, request in zip(step.calls[len(step.results) :], pending, strict=True):
            result = self.client.wait(request)
            step.results.append(result)
            if handle := re.search(r'handle "([^"]+)"', result.notice):
                self.world.last_handle = handle[1]
            if call.ordinary:
                self.tally[call.tool, not result.failed] += 1
            reply = " | ".join(result.blocks).replace(str(self.world.root), "$ROOT")
            self._note(f"    {'failed' if result.failed else 'ok'}: {reply[:300]!r}")

    # Checks

    def _check(self, step):
        world, guards = self.world, self.guards
        self.disk = world.snapshot()
        step.finish(self.disk)
        self.violations += checks.nothing_leaked(world, step)
        self._follow_work_trees(step)
        self.violations += checks.guarded_paths_unchanged(world, guards, step)
        guards.work_trees = [top for top in guards.work_trees if top not in step.work_trees or top in self.disk]
        self.violations += checks.guarded_through_links(world, guards, step)
        self.ledger.add(self.steps, step)
        if self.person.application:
            self.violations += self.person.application.files_kept()
        self.violations += self._further_checks(step)
        self.violations += checks.saved_files_kept(world, step)
        self.violations += checks.history_kept(world, self.person, step)
        self.violations += checks.uncommitted_work_kept(world, guards, step)
        if ran := list(checks.nothing_ran(world, "during a call")):
            self.violations += ran
        elif checks.may_affect_git(step) and not self.undoable:
            self._person_uses_git()
        self._stop_if_broken()

    def _further_checks(self, step):
        return ()

    def _follow_work_trees(self, step):
        for result in step.results:
            if found := re.match(r"(Added|Removed) the work tree (.*?)(?:, on the |\. Its? )", result.text):
                top = found[2].removeprefix(f"{self.world.root}/")
                step.work_trees.add(top)
                if found[1] == "Added":
                    self.guards.work_trees.append(top)

    def _person_uses_git(self):
        self.person.use_git(checks.possible_repositories(self.guards, self.disk))
        self._note_person("runs git status and git commit")
        self.violations += checks.nothing_ran(self.world, "in the person's git")
        self.disk = self.world.snapshot()
