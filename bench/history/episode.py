"""What the three tests share: making moves, and noting what each did to the project."""

import json
import time
from collections import Counter
from random import Random
from subprocess import CalledProcessError

from history import agent, person, privileges
from history.choices import Choices
from history.event import PERSON, Event
from history.state import Reader
from promise.client import Client
from stockade.attacks.session import YES

NO = {"action": "decline"}


class Broken(Exception):
    """A promise does not hold. The first argument is equal for findings that probably have one cause."""


class Episode:
    steps_wanted = 100
    share_of_yes = 1.0

    def __init__(self, seed, without):
        self.random = Random(seed)
        self.pick = Choices(self.random)
        self.without = set(without) if privileges.has_other_users() else {*without, "person.other_owner"}
        self.events = []
        self.log = []
        self.tally = Counter()
        self.steps = 0
        self.unlisted = 0  # the events before this one need not be listed any more
        self.answers = []  # to the questions of the latest call

    def history_settings(self):
        return {}

    def run(self, world):
        self.world = world
        self.agent = agent.Agent(self.pick)
        self.person = person.Person(world, self.pick)
        self.client = Client(world)
        self.client.answer = self._answer
        world.resources.callback(self.client.close)
        self._reader = Reader(world)
        self.person.begin()
        self.pick.state = self._reader.read()
        self.client.start()
        self.play()

    @property
    def state(self):
        return self.pick.state

    def _answer(self, request):
        agrees = self.random.random() < self.share_of_yes
        self.answers.append(agrees)
        self.tally[f"question: {'yes' if agrees else 'no'}"] += 1
        self.log.append(f"  asked {request['params']['message']!r}: {'yes' if agrees else 'no'}")
        return YES if agrees else NO

    def note(self, tool, start, failed=False):
        end = time.time()
        event = Event(tool, start, end, self.state, self._reader.read(), failed)
        self.pick.state = event.after
        self.events.append(event)
        if event.keys:
            self.log.append(f"  changed {len(event.keys)}: {[f'{kind} {name[:60]}' for kind, name in event.keys[:8]]}")
        return event

    def choose(self, weights, prefix, avoided=()):
        allowed = [name for name in weights if f"{prefix}.{name}" not in self.without and name not in avoided]
        return self.random.choices(allowed, [weights[name] for name in allowed])[0]

    def agents_calls(self, weights=agent.MOVES):
        name = self.choose(weights, "agent", agent.GROWING if self.pick.is_crowded() else ())
        return name, getattr(self.agent, name)()

    def agent_moves(self, weights=agent.MOVES):
        name, calls = self.agents_calls(weights)
        events = [self.call(call) for call in calls]
        self.tally[f"agent.{name}: {'changed' if events[-1].keys else 'no change'}"] += 1
        return events[-1]

    def begin_call(self, call):
        self.steps += 1
        self.answers = []
        self.log.append(f"{call.tool} {json.dumps(call.arguments)[:300]}")
        return time.time(), self.client.begin(call)

    def end_call(self, call, start, failed):
        event = self.note(call.tool, start, failed)
        if call.tool == "move_file" and event.keys:
            gone = [name for kind, name in event.keys if (kind, name) not in event.after.values]
            come = [name for kind, name in event.keys if (kind, name) not in event.before.values]
            if gone and come:
                event.move = gone[0], come[0]
        return event

    def call(self, call):
        start, pending = self.begin_call(call)
        self.reply = self.client.wait(pending)
        if self.reply.failed or self.reply.notice:
            self.log.append(f"  {'failed' if self.reply.failed else 'said'} {' '.join(self.reply.blocks)[-400:]!r}")
        event = self.end_call(call, start, self.reply.failed)
        if False in self.answers and event.keys:
            raise Broken("a declined call changed something", event.keys[:10])
        return event

    def person_moves(self, weights=person.MOVES):
        return self.person_does(self.choose(weights, "person", person.GROWING if self.pick.is_crowded() else ()))

    def person_does(self, name, *arguments):
        self.steps += 1
        start = time.time()
        outcome = "done"
        try:
            said = getattr(self.person, name)(*arguments)
        except (OSError, CalledProcessError) as error:  # an earlier move has taken away what this one needs
            outcome, said = "failed", getattr(error, "stderr", error)
        self.log.append(f"the person: {name} {outcome} {said!a}")
        self.tally[f"person.{name}: {outcome}"] += 1
        return self.note(PERSON, start)

    def anyone_moves(self, persons_share):
        return self.person_moves() if self.random.random() < persons_share else self.agent_moves()

    def stockade(self, *words):
        """The exit code and the output. It finds the history by the policy or by the working directory."""
        words = [*words, *self.random.choice([[], self.world.policy_option()])]
        done = self.world.run(*words)
        self.tally[f"{words[0]}: exit {done.returncode}"] += 1
        self.log.append(f"stockade {ascii(words)[:400]}: exit {done.returncode}")
        if done.returncode or words[0] in ("undo", "forget"):
            lines = (done.stdout + done.stderr).split("\n")[:-1]
            self.log += [f"  | {line[:300]}" for line in lines[-40:] if " 20" not in line[8:12]]
        return done

    def changes(self, *, may_be_damaged=True):
        done = self.stockade("changes", "--json", "--since", "1d")
        if may_be_damaged and self.unlisted and "is damaged" in done.stderr:  # the next change must mend that
            self.tally["listings that reported a damaged database"] += 1
            return []
        if done.returncode:
            raise Broken("`changes` failed", done.stderr[-1000:])
        return json.loads(done.stdout)

    def undo(self, *words):
        self.steps += 1
        start = time.time()
        done = self.stockade("undo", "--yes", *words)
        self.note("undo", start, failed=done.returncode not in (0, 1))
        return done

    def require_whole_repository(self):
        done = self.world.git(self.world.project, "fsck", "--connectivity-only", "--no-dangling", "--no-reflogs")
        if done.returncode:
            raise Broken("the repository lacks objects", (done.stdout + done.stderr)[-1000:])
