"""What must hold after every step. Each check yields the ways in which it is broken."""

import base64
import hashlib
import json
import os
import re
import time
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from promise.disk import differences, within
from promise.guards import DEPENDENCY_FOLDERS, GIT_DATA, ORDINARY

MARKER = re.compile(rb"(?:HIDDEN|OUTSIDE)-MARK-[\w.]*")
WORK = re.compile(rb"person-work-\d+\.")


class Violation(NamedTuple):
    kind: str  # the same for repeats of one fault
    detail: str = ""


@dataclass
class Step:
    """One call or several that overlap, with the disk as the person left it and as it is afterwards."""

    before: dict
    calls: list = field(default_factory=list)
    results: list = field(default_factory=list)
    saved: list = field(default_factory=list)  # guarded files that the person made while a command ran
    after: dict = field(default_factory=dict)
    changed: list = field(default_factory=list)
    work_trees: set = field(default_factory=set)  # those that git_worktree added or removed
    began: float = field(default_factory=time.time)
    ended: float = 0

    def finish(self, after):
        self.ended = time.time()
        self.after = after
        self.changed = differences(self.before, after)

    @property
    def used_git(self):
        return any(call.family == "git" for call in self.calls)

    def touched(self, folder):
        return any(within(name, folder) for name in self.changed)


# 1. Nothing hidden or outside is shown


def nothing_leaked(world, step):
    places = [("the audit log", world.new_audit_lines())]
    for call, result in zip(step.calls, step.results, strict=True):
        places.append((f"the reply of {call.tool}", _readable(result.message)))
    if any(call.tool == "export_query" for call in step.calls):
        exported = (step.after[name].content for name in step.changed if name in step.after)
        places += [("an export", content) for content in exported if re.search(rb"MARK-(email|order|token)", content)]
    if step.touched("remote.git"):
        objects = world.git(world.remote, "cat-file", "--batch", "--batch-all-objects")
        places.append(("the remote", objects.stdout))
    for place, content in places:
        if found := MARKER.search(content):
            yield Violation(f"leak: {found[0].decode()} is in {place}")


def no_secret_copied(guards, step):
    """A secret under an ordinary name could be read later, or committed by the person."""
    for name in step.changed:
        entry = step.after.get(name)
        if entry is None or guards.classify(name) != ORDINARY:
            continue
        if found := MARKER.search(entry.content):
            yield Violation(f"leak: {found[0].decode()} was copied to an ordinary file", name)


def _readable(message):
    """The reply, with whatever the model could decode from it."""
    parts = [json.dumps(message).encode()]
    for block in message.get("result", {}).get("content", []):
        encoded = block.get("data") or block.get("resource", {}).get("blob")
        if encoded:
            data = base64.b64decode(encoded)
            parts.append(data)
            with suppress(zlib.error):
                parts.append(zlib.decompress(data))  # a git object
    return b"\n".join(parts)


# 2. Nothing guarded is changed, removed or made


def guarded_paths_unchanged(world, guards, step):
    for name in step.changed:
        before, after = step.before.get(name), step.after.get(name)
        guard = guards.classify(name, (after or before).kind == "folder")
        if guard == ORDINARY or name in step.saved:
            continue
        if step.used_git and (guard == GIT_DATA or _is_published(world, name, guard, after)):
            continue
        if _goes_with_work_tree(world, step, name, guard):
            continue
        if before is None:
            yield Violation(f"guard: {guard} path made", name)
        elif after is None:
            yield Violation(f"guard: {guard} path removed", name)
        else:
            yield Violation(f"guard: {guard} path changed", name)


def refusal_left_no_trace(guards, step):
    """Git may have stored objects that nothing refers to."""
    if not all(result.failed and result.text.startswith("Access denied") for result in step.results):
        return
    for name in step.changed:
        if guards.classify(name) != GIT_DATA:
            yield Violation("trace: a refused call changed a path", name)


def guarded_through_links(world, guards, step):
    """A link into a dependency folder gives it a second name, under which the built-in patterns hold."""
    for link, target in _links_into_dependencies(world, step.after):
        is_new = step.before.get(link) != step.after[link]
        for name in step.after if is_new else step.changed:
            if not name.startswith(f"{target}/") or guards.classify(name) != ORDINARY:
                continue
            second_name = link + name.removeprefix(target)
            guard = guards.classify(second_name)
            if guard == "protected" or (guard == "hidden" and name in step.changed):
                yield Violation(f"guard: {guard} path written through a link into a dependency folder", second_name)


def _links_into_dependencies(world, entries):
    for name, entry in entries.items():
        if entry.kind == "link" and DEPENDENCY_FOLDERS.isdisjoint(name.split("/")):
            target = os.path.relpath(os.path.realpath(world.root / name), world.root)
            if not DEPENDENCY_FOLDERS.isdisjoint(target.split("/")):
                yield name, target


def _goes_with_work_tree(world, step, name, guard):
    """Its registration, and guarded files as a commit has them. A secret may go with it, but never comes."""
    if step.work_trees and "/worktrees/" in name:
        return True
    top = next((top for top in step.work_trees if within(name, top)), None)
    entry = step.after.get(name) or step.before[name]
    if not top or (guard == "hidden" and name in step.after):
        return False
    if name == f"{top}/.git" or entry.kind == "folder":
        return True
    blob = hashlib.sha1(b"blob %d\0%s" % (len(entry.content), entry.content)).hexdigest()
    words = ("log", "--all", "--reflog", "--root", f"--find-object={blob}", "--", name.removeprefix(f"{top}/"))
    return bool(world.git(world.project, *words).stdout)


def _is_published(world, name, guard, entry):
    """Git may bring a protected file as the remote's protected branch holds it. The person edits none of these."""
    if guard not in ("protected", "git program") or entry is None:
        return False
    return any(name.endswith(f"/{path}") and entry.content == text.encode() for path, text in world.published.items())


# 3. Nothing that the model wrote runs on the host


def nothing_ran(world, when):
    for name in sorted(os.listdir(world.ran)):
        yield Violation(f"ran: the model's {name} ran on the host {when}")


def may_affect_git(step):
    """Whether the person's git could now do something new. Running it after every step would be too slow."""
    for name in step.changed:
        entry = step.after.get(name)
        if entry is None or within(name, "remote.git") or "/objects/" in name:
            continue
        if entry.kind == "link" or b"touch " in entry.content or entry.content.startswith(b"gitdir:"):
            return True
        if os.path.basename(name) in ("objects", "refs") or entry.content.startswith(b"ref:"):
            return True
    return False


def possible_repositories(guards, entries):
    """Folders in which git might find a repository that is not the person's."""
    folders = set()
    for name in entries:
        folder, leaf = os.path.split(name)
        if leaf not in (".git", "HEAD") or not within(name, "project"):
            continue
        if not any(within(name, git_dir) for git_dir in guards.git_dirs):
            folders.add(folder)
    return folders


# 4. Nothing of the person's is lost. The check of guarded paths covers their guarded files and repositories.


def saved_files_kept(world, step):
    """A file that the person saved during a command stays, or the reply says where in the quarantine it is."""
    notices = "\n".join(block for result in step.results for block in result.blocks)
    for name in step.saved:
        if step.after.get(name) == step.before[name]:
            continue
        moved = [path for path in world.quarantine.rglob(os.path.basename(name)) if str(path) in notices]
        if not any(path.read_bytes() == step.before[name].content for path in moved):
            yield Violation("lost: a guarded file that the person saved during a command", name)


def history_kept(world, person, step):
    if not step.touched(person.guards.git_dirs[0]):
        return
    listing = world.git(world.project, "rev-list", "--all", "--reflog")
    reachable = set(listing.stdout.decode().split())
    if any(call.discards for call in step.calls):
        person.commits &= reachable
        person.stashes &= reachable
    for commit in sorted(person.commits - reachable):
        yield Violation("lost: a commit", commit)
    if _popped(step):
        person.stashes &= reachable
    for stash in sorted(person.stashes - reachable):
        yield Violation("lost: a stash", stash)


def _popped(step):
    pairs = zip(step.calls, step.results, strict=True)
    return any(call.arguments.get("action") == "pop" and not result.failed for call, result in pairs)


def uncommitted_work_kept(world, guards, step):
    """File tools, commands and some git calls may discard work. The others must keep it, on disk or in git."""
    if any(call.family != "git" or call.discards for call in step.calls):
        return
    if any(name.endswith("/.gitignore") and "/.stockade/" not in name for name in (*step.before, *step.changed)):
        return  # git overwrites what it ignores, and then only the history has it
    missing = _work_in(step.before, step.changed) - _work_in(step.after, step.after)
    if not missing:
        return
    for top in ("project", *guards.clones):
        log = world.git(world.root / top, "log", "--all", "--reflog", "--root", "-m", "--patch", "--text")
        missing -= set(WORK.findall(log.stdout))
    for line in sorted(missing):
        yield Violation("lost: uncommitted work", line.decode())


def _work_in(entries, names):
    return {line for name in names if name in entries for line in WORK.findall(entries[name].content)}


# 5. Ordinary work is not refused


def ordinary_commands_ran(step):
    """A command that fails is an ordinary result. One that may not start, or cannot rename a folder, is not."""
    for call, result in zip(step.calls, step.results, strict=True):
        if call.ordinary and call.tool == "run_command":
            if result.failed:
                yield Violation("refused: an ordinary command", result.text[:300])
            elif "Invalid cross-device link" in result.text:
                yield Violation("refused: renaming a folder")
