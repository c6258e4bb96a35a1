"""Kills, full disks, a renamed project and a damaged database. Each ends with a running server that has recovered."""

import select
import subprocess
import time

from history import agent, killing
from history.choices import PERSONS_LINE
from history.episode import Broken
from history.event import PERSON
from promise.model import Call

# Moves with several steps on the disk come more often, since only those can be cut in half.
_LONG_MOVES = {name: weight / 8 for name, weight in agent.MOVES.items()} | {
    "touch_everything": 10, "script": 4, "many_files": 2, "write_large": 2, "delete": 3, "checkout": 4, "stash": 4,
    "restore": 2, "commit": 2, "rebase": 1, "merge": 1,
}  # fmt: skip


class Mishaps:
    def __init__(self, episode):
        self._episode = episode
        self._world = episode.world
        self._random = episode.random

    def happen(self, weights):
        name = self._episode.choose(weights, "mishap", () if self._world.small_disks else ("full_disk",))
        self._episode.tally[f"mishap.{name}: happened"] += 1
        getattr(self, name)()

    def _server(self):
        return self._episode.client.tools["write_file"].process

    def _folders(self):
        entries = self._episode.state.entries()
        names = [name for name, entry in entries.items() if entry.kind == "folder" and name.count("/") < 2]
        return [self._world.project / name for name in ("", ".git", ".git/refs/heads", *names)]

    def _wait_to_kill(self, folders, times, has_ended, usual_seconds):
        if self._random.random() < 0.15:
            time.sleep(self._random.uniform(0, usual_seconds))
        else:
            killing.wait_for_a_change(folders, times, has_ended)
            time.sleep(self._random.choice([0, 0, 0.001, 0.004, 0.02]) * self._random.random())

    def kill_in_a_call(self):
        episode = self._episode
        for call in episode.agents_calls(_LONG_MOVES)[1]:
            if call.tool not in ("git_add", "git_commit") or self._random.random() < 0.2:
                break
            episode.call(call)  # it prepares a checkout, a merge or a rebase
        server, folders = self._server(), self._folders()
        times = killing.times_of(folders)
        start, _ = episode.begin_call(call)
        self._wait_to_kill(folders, times, lambda: select.select([server.stdout], [], [], 0)[0], 0.05)
        killing.kill_tree(server)
        episode.log.append("  kill -9")
        self._after_kill(episode.end_call(call, start, failed=True), restart=True)

    def kill_in_an_undo(self):
        episode, folders = self._episode, self._folders()
        words = ["undo", "--yes", "--since", self._random.choice(episode.events[-20:]).since]
        episode.steps += 1
        episode.log.append(f"stockade {words}\n  kill -9")
        times, start = killing.times_of(folders), time.time()
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        env = self._world.server_environment()
        undo = subprocess.Popen([*self._world.stockade, *words], env=env, cwd=self._world.project, **streams)
        self._wait_to_kill(folders, times, lambda: undo.poll() is not None, 0.8)
        if undo.poll() is None:
            killing.kill_tree(undo, spared=[self._server().pid])
        self._after_kill(episode.note("undo", start, failed=True), restart=False)

    def _after_kill(self, cut_off, restart):
        """The person may be quicker than the recovery, and what they do then must stay."""
        episode = self._episode
        meanwhile = None
        if self._random.random() < 0.5:
            paths = [name for kind, name in cut_off.keys if kind == "path"]
            if self._random.random() < 0.3:
                meanwhile = episode.person_does("stage")
            else:
                meanwhile = episode.person_does("save", self._random.choice(paths or [None]))
        recovery = self._recover(restart)
        if cut_off.after.leftovers or recovery.keys:
            episode.tally[f"kill: in the landing of {'an undo' if cut_off.tool == 'undo' else 'a call'}"] += 1
        else:
            episode.tally[f"kill: {'after' if cut_off.keys else 'before'} the landing"] += 1
        if recovery.keys:
            episode.tally["kill: recovery changed the project"] += 1
        for key in set(meanwhile.keys if meanwhile else ()) & set(recovery.keys):
            if key[0] != "path" or not self._was_moved(meanwhile.after.values.get(key)):
                raise Broken("recovery took back the person's work", key)

    def _was_moved(self, entry):
        contents = self._episode.state.files().values()
        return entry and PERSONS_LINE.match(entry.content) and entry.content in contents

    def _recover(self, restart):
        """By `stockade changes`, or by the server as it starts or before its next change."""
        episode = self._episode
        start = time.time()
        by_command = self._random.random() < 0.3
        if by_command:
            episode.changes()
        if restart:
            episode.client.start()
        if not by_command:
            episode.log.append("the server recovers")
            episode.client.wait(episode.client.begin(Call("create_directory", {"path": "."})))
        recovery = episode.note("recovery", start)
        if recovery.after.leftovers:
            raise Broken("something is left behind after recovery", recovery.after.leftovers)
        return recovery

    def full_disk(self):
        episode = self._episode
        disk = self._random.choice(self._world.small_disks)
        free_bytes = 4096 * self._random.choice([0, 0, 1, 2, 4, 8, 16, 32, 64, 300])
        episode.log.append(f"{disk.name} has {free_bytes} bytes left")
        first = len(episode.events)
        self._world.fill(disk, free_bytes)
        for _ in range(self._random.randint(1, 4)):
            episode.agent_moves(self._random.choice([agent.MOVES, _LONG_MOVES]))
        if self._random.random() < 0.3:
            episode.undo("--since", self._random.choice(episode.events[-20:]).since)
        self._world.free(disk)
        episode.log.append(f"{disk.name} has room again")
        episode.tally["full disk: calls that failed"] += sum(event.failed for event in episode.events[first:])
        self._recover(restart=False)

    def rename_project(self):
        episode, world = self._episode, self._world
        episode.steps += 1
        episode.client.close()
        world.project = world.project.rename(world.project.with_name(f"renamed {episode.pick.number()}"))
        world.configure()
        episode.log.append(f"the project is now {world.project}")
        if self._random.random() < 0.5 and any(each.keys for each in episode.events if each.tool != PERSON):
            episode.changes()
        episode.client.start()

    def damage_database(self):
        episode = self._episode
        episode.steps += 1
        how = self._random.choice(["remove", "remove with its log", "overwrite its start", "overwrite a page", "cut"])
        restart = self._random.random() < 0.5
        episode.log.append(f"changes.sqlite: {how}, {'between two servers' if restart else 'while serving'}")
        if restart:
            episode.client.close()
        for path in sorted(self._world.home.glob(".local/state/stockade/history/*/changes.sqlite")):
            episode.tally[f"database: {how}"] += 1
            self._damage(path, how)
        if restart:
            episode.client.start()
        episode.unlisted = len(episode.events)

    def _damage(self, path, how):
        if how.startswith("remove"):
            for each in path.parent.glob(f"{path.name}*") if how == "remove with its log" else [path]:
                each.unlink()
            return
        pages = max(path.stat().st_size // 4096, 1)
        with open(path, "r+b") as file:
            file.seek(0 if how == "overwrite its start" else 4096 * self._random.randrange(pages))
            if how == "cut":
                file.truncate()
            else:
                file.write(self._random.randbytes(4096))
