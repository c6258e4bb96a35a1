"""The watcher. It surveys the grants once, and from then on looks only at what the kernel says has changed."""

import os
import stat
from contextlib import nullcontext, suppress

from msgspec.structs import replace

from stockade.calls.frames import pack, unpack
from stockade.calls.text import one_line
from stockade.calls.tool import Denied
from stockade.guards import running
from stockade.guards.facts import Facts, Found, with_facts
from stockade.guards.finder import Finder
from stockade.guards.git_directories import read_small
from stockade.guards.stamp import Stamp, unchanged
from stockade.guards.steps import UPDATE, Update, WatcherSetup
from stockade.guards.worker import findings, inotify
from stockade.guards.worker.contents import Contents
from stockade.guards.worker.secrets import Secrets
from stockade.guards.worker.tree import Tree
from stockade.guards.worker.watches import Event, Watches, allowance
from stockade.worker import loop
from stockade_policy.builtin import TRANSIT
from stockade_policy.decision import deny
from stockade_policy.paths import join, overlaps, upwards, within_any

MAX_CHANGED = 5000  # paths in one update
MAX_ROUNDS = 5


class Watcher:
    def __init__(self, setup: WatcherSetup, most_watches: int) -> None:
        self._setup = setup.guards
        self._host = unpack(setup.guards.host_facts, Facts)
        self._files = with_facts(setup.guards.files, Facts(globs=self._host.globs))
        self._watches = Watches(setup.queue, most_watches)
        self._contents = Contents(self._files)
        entered = replace(self._files, revealed=setup.revealed)
        self._tree = Tree(entered, setup.guards.files.roots, self._watches, contents=self._contents)
        self._secrets = Secrets(self._tree, self._contents)
        self._outer_git_paths = setup.outer_git_paths
        self._consulted: dict[str, Stamp] = {}  # the files and folders that the facts were read from
        self._relevant: set[str] = set()  # the consulted paths, those that the facts name, and the folders above both
        self._extra_watched: set[str] = set()  # folders that are watched for what was consulted, such as `.git`
        self._has_unwatched_inputs = False  # whether some consulted folder could not be watched
        self._changed_before_watch = False  # whether a consulted path changed before it was watched
        self._rules = self._files
        self._reported: Found | None = None
        self._next_update = Update(lost_track=True)
        self._renamed_from: dict[int, str] = {}  # by cookie
        self.found = self._survey()

    def update(self) -> Update:
        """Return what has changed since the last update. The result covers every change made before this call."""
        # Repeat until nothing changes. A pass that spans the end of a program that wrote in place sees neither its
        # record nor its links.
        for _ in range(MAX_ROUNDS):
            if not self._apply_events():
                break
            self.found = self._survey()
        self._require_complete()
        update, self._next_update = self._next_update, Update()
        update.changed_elsewhere = self._watches.take_changed_elsewhere()
        # Keep the last rename, whose second event may not be queued yet.
        self._renamed_from = dict(list(self._renamed_from.items())[-1:])
        if update.arrived:
            for path, is_dir in self.found.hidden.items():
                if not update.arrived.isdisjoint(upwards(path)):
                    update.appeared[path] = is_dir
        update.must_poll = self._changed_before_watch or self._has_unwatched_inputs or not self._tree.is_all_watched
        if not self._tree.is_all_watched or len(update.changed) > MAX_CHANGED:
            update.lost_track = True
            update.changed = set()
        if self.found != self._reported:
            update.found = pack(self.found)
            self._reported = self.found
        return update

    def _apply_events(self) -> bool:
        """Apply the queued events to the tree. Return whether the facts or the guarded paths may have changed."""
        events = list(self._watches.take_events(self._tree))
        for event in events:
            self._record_event(event)
        versions = self._tree.version, self._contents.version
        self._tree.update(events)
        if (self._tree.version, self._contents.version) != versions:
            return True
        if self._changed_before_watch or any(map(self._is_relevant, events)):
            return True
        if self._tree.is_all_watched and not self._has_unwatched_inputs:
            return False
        return not unchanged(self._consulted) or self._guarded_paths(self.found.facts) != self.found

    def _record_event(self, event: Event) -> None:
        """Add one event to the next update."""
        update = self._next_update
        update.lost_track |= bool(event.mask & inotify.OVERFLOW)
        if not event.name or event.folder not in self._tree:
            return
        path = join(event.folder, event.name)
        is_dir = bool(event.mask & inotify.IS_FOLDER)
        update.changed.add(path)
        if event.mask & inotify.LEFT and event.cookie:
            self._renamed_from[event.cookie] = path
        if is_dir and event.cookie:
            update.moved.add(path)
        if not event.mask & inotify.ARRIVED:
            return
        if is_dir:
            update.arrived.add(path)
        source = self._renamed_from.pop(event.cookie, None)
        if self._is_hidden(path, is_dir):
            update.appeared[path] = is_dir
            if source:  # editors save by renaming a temporary file over the original
                update.aliases[source] = path
        elif source and self._is_hidden(source, is_dir):
            update.aliases[path] = source

    def _is_hidden(self, path: str, is_dir: bool) -> bool:
        if path in self.found.hidden:
            return True
        may_match = self._rules.hiding.may_match(os.path.basename(path)) and f"/{TRANSIT}" not in path
        return bool(may_match and self._rules.denial_for(path, "read", is_dir) and not os.path.islink(path))

    def _is_relevant(self, event: Event) -> bool:
        if not event.name:
            return bool(event.mask & inotify.OVERFLOW) or event.folder in self._extra_watched
        path = join(event.folder, event.name)
        if event.mask & (inotify.ARRIVED | inotify.LEFT):
            return path in self._relevant or event.folder in self._consulted
        return path in self._consulted

    def _guarded_paths(self, facts: Facts) -> Found:
        return findings.guarded_paths(self._setup.files, facts, self._tree)

    def _survey(self) -> Found:
        """Compute the facts and the guarded paths afresh from the tree, and watch the files that they depend on."""
        finder = Finder(self._setup.files, self._setup.git)
        findings.find_facts(finder, self._host, self._tree)
        self._secrets.add_facts(finder)
        self._add_running_programs_facts(finder)
        self._consulted = finder.consulted
        self._watch_consulted_folders()
        self._changed_before_watch = not unchanged(self._consulted)
        self._rules = with_facts(self._setup.files, finder.facts)
        named = (*finder.consulted, *findings.named_by(self._rules, finder.facts))
        self._relevant = {above for path in named for above in upwards(path)}
        return self._guarded_paths(finder.facts)

    def _add_running_programs_facts(self, finder: Finder) -> None:
        """Add the facts from before each running program that writes in place.

        Such a program can remove a guarded link for as long as it runs. The link's target must stay guarded.
        """
        for entry in finder.entries(finder.route(join(self._setup.programs_folder, running.RUNNING))):
            with suppress(ValueError):
                record = unpack(read_small(entry.path), running.Record)
                if any(overlaps(root, self._tree.roots) for root in record.files.write_roots):
                    finder.facts.add(record.before.facts)

    def _watch_consulted_folders(self) -> None:
        """Watch the folders that the facts were read from and that the tree does not enter, such as `.git`."""
        for folder in self._extra_watched:  # it may have been replaced, so its watch is made anew
            if folder not in self._tree:
                self._watches.remove(folder)
        self._extra_watched = set()
        self._has_unwatched_inputs = False
        mounted = (*self._tree.roots, self._setup.programs_folder, *self._outer_git_paths)
        for folder in {above for path in self._consulted for above in upwards(path)}:
            with suppress(OSError, ValueError):
                if folder in self._tree or not within_any(folder, mounted):
                    continue
                status = os.lstat(folder)
                if stat.S_ISDIR(status.st_mode):
                    self._extra_watched.add(folder)
                    self._has_unwatched_inputs |= not self._watches.add(folder, status.st_dev)

    def _require_complete(self) -> None:
        for folder, notable in self._tree.notable.items():
            if notable.is_unreadable:
                reason = f"{one_line(folder)} cannot be listed, so it is not known what its links and settings guard"
                raise Denied(deny("files", reason, "The user can open it with `chmod u+rx`, or hide it in a policy."))


def _start(setup: WatcherSetup) -> loop.Opener:
    watcher = nullcontext(Watcher(setup, allowance()))
    return lambda _: watcher


def main() -> None:
    loop.serve(WatcherSetup, _start, steps=[UPDATE.handled_by(lambda watcher, _: watcher.update())])
