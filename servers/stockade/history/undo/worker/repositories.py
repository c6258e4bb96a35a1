"""Working out how to take changes to repositories back, and doing it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from msgspec.structs import replace

from stockade.calls.tool import Denied, Failure
from stockade.git import job
from stockade.git.territory import Territory
from stockade.git.worker import discovery, linked, reflogs, state
from stockade.git.worker.repository import Repository
from stockade.git.worker.state import GitChange, Values
from stockade.guards.git_directories import exists
from stockade.history.steps import Setup
from stockade_policy.model import Limits
from stockade_policy.paths import join

_MAKE_COMMITS = ("git_commit", "git_merge", "git_pull", "git_cherry_pick", "git_revert", "undo")
_PRUNED = "git has pruned the earlier version"


@contextmanager
def opened(setup: Setup, top: str, settings: job.Settings) -> Iterator[Repository]:
    files = setup.guards.files
    layout = discovery.inspect(Territory(files, setup.external_git_dirs), top, "write")
    git_setup = job.Setup(setup.guards, setup.history, Limits(), (), setup.external_git_dirs, b"")
    with Repository(git_setup, job.Job(), layout, top, job.Config(settings), files) as repo:
        yield repo


def apply(setup: Setup, change: GitChange) -> None:
    """It may be done twice. A key that someone else has changed meanwhile stays."""
    if not exists(join(change.top, ".git")):  # it has gone, or could not be brought back
        return
    with opened(setup, change.top, change.settings) as repo:
        now = state.read(repo)
        wanted = {key: value for key, value in change.after.items() if now.get(key, "") == change.before[key]}
        if state.STASH in change.after and now.get(state.STASH, "") in _on_the_way_to(change.after[state.STASH]):
            wanted[state.STASH] = change.after[state.STASH]
        state.write(repo, wanted, change.git_dirs, change.reflogs)


def _on_the_way_to(stashes: str) -> list[str]:
    """The list is written from its oldest entry on, which may have been cut off."""
    lines = stashes.splitlines()
    return ["\n".join(lines[start:]) for start in range(1, len(lines) + 1)]


class Returning(NamedTuple):
    """A work tree that an undo brings back, as it was when it was removed."""

    value: str
    git_dir: linked.Snapshot | None
    own_values: Values


class GitPlan:
    """Give it changes from the newest to the oldest."""

    def __init__(self, setup: Setup, wants: Callable[[str], bool], *, only_paths: bool) -> None:
        self._setup = setup
        self._wants = wants
        self._only_paths = only_paths
        self._now: dict[str, Values] = {}  # by work tree, as it is on the disk
        self._planned: dict[str, Values] = {}  # by work tree, also one that is still to come back
        self._settings: dict[str, job.Settings] = {}
        self._repositories: dict[str, str] = {}  # the git directory that each shares with others
        self._going: set[str] = set()  # work trees that go, though an earlier one may come back in their place
        self._returning: dict[tuple[str, str], Returning] = {}  # by repository and key
        self._reflogs: dict[tuple[str, str], str] = {}  # of deleted refs that come back, by repository and key
        self.unreadable: set[str] = set()
        self.left: dict[str, str] = {}

    def take_back(self, changes: list[GitChange], tool: str, *, has_files: bool) -> bool:
        """All that one call did, or nothing. False if its files must stay too."""
        if len(changes) < 2:
            return all(self._take_back(change, tool, has_files) for change in changes)
        for change in changes:
            if change.top not in self._planned:
                with suppress(Failure, Denied):  # it is named when its turn comes
                    self._read(change.top, change.settings)
        planned = {top: dict(values) for top, values in self._planned.items()}
        earlier = planned, set(self._going), dict(self._returning), dict(self._reflogs)
        if all(self._take_back(change, tool, has_files) for change in reversed(changes)):
            return True
        self._planned, self._going, self._returning, self._reflogs = earlier
        return False

    def _read(self, top: str, settings: job.Settings) -> None:
        if top in self._going:
            raise Failure("its work tree is removed")
        with opened(self._setup, top, settings) as repo:
            self._now[top] = state.read(repo)
            self._repositories[top] = repo.layout.common_dir
        self._planned[top] = dict(self._now[top])
        self._settings[top] = settings
        for other in self._others(top)[:1]:
            self._share(other)

    @contextmanager
    def _repository_of(self, top: str) -> Iterator[Repository]:
        """Through a work tree that is on the disk."""
        present = next(other for other in self._now if self._repositories[other] == self._repositories[top])
        with opened(self._setup, present, self._settings[present]) as repo:
            yield repo

    def _take_back(self, change: GitChange, tool: str, has_files: bool) -> bool:
        top = change.top
        if top not in self._planned:
            try:
                self._read(top, change.settings)
            except (Failure, Denied) as error:
                self.left[join(top, ".git")] = str(error)
                self.unreadable.add(top)
                return True
        if top not in self._now:
            self._settings[top] = change.settings
        why = _has_moved_on(change, self._planned[top]) or self._has_staged_work(change)
        if why := why or self._holds_pruned_stash(change, has_files):
            self.left[f"{tool} in {top}"] = why
            return False
        for key in sorted(change.after):
            is_entry = key.startswith(state.INDEX)
            if not self._only_paths or (is_entry and self._wants(join(top, key.removeprefix(state.INDEX)))):
                earlier = self._planned[top].get(key, "")
                self._key(change, key, tool)
                if key.startswith(state.WORK_TREE):
                    self._follow_work_tree(change, key, earlier)
        self._share(top)
        return True

    def _holds_pruned_stash(self, change: GitChange, has_files: bool) -> str:
        """After a pop, the files and the index may be all that is left of a stash."""
        dropped = _stash_commits(change.before) - _stash_commits(change.after)
        if dropped and (has_files or any(key.startswith(state.INDEX) for key in change.after)):
            with self._repository_of(change.top) as repo:
                if repo.missing_objects(dropped):
                    return "git has pruned the stash, so its edits would be lost"
        return ""

    def _has_staged_work(self, change: GitChange) -> str:
        """In a work tree that the change added. Its files need not show that."""
        for key in _added_work_trees(change):
            if not self._planned[change.top].get(key):
                continue
            tree = state.work_tree(key, change.after[key])
            with self._repository_of(change.top) as repo:
                if tree.top in self._planned:
                    values = self._planned[tree.top]
                else:
                    with linked.opened(repo, tree.name, tree.top) as inner:
                        values = state.read(inner)
                if state.staged(values) != state.staged(state.when_registered(repo, tree, change.git_dirs.get(key))):
                    return "its work tree has been used since"
        return ""

    def _follow_work_tree(self, change: GitChange, key: str, earlier: str) -> None:
        """Older changes in a work tree that comes back are taken back from how it was when it was removed."""
        repository = self._repositories[change.top]
        value = self._planned[change.top].get(key, "")
        if earlier and not value:
            top = state.work_tree(key, earlier).top
            self._going.add(top)
            self._planned.pop(top, None)
            self._returning.pop((repository, key), None)
        elif value and not earlier:
            tree = state.work_tree(key, value)
            git_dir = change.git_dirs.get(key)
            try:
                with self._repository_of(change.top) as repo:
                    own_values = state.when_registered(repo, tree, git_dir)
            except Failure as error:
                self.left[_name(change.top, key)] = str(error)
                self._planned[change.top][key] = ""
                return
            self._returning[repository, key] = Returning(value, git_dir, own_values)
            self._planned[tree.top] = dict(own_values)
            self._repositories[tree.top] = repository
            self._settings.setdefault(tree.top, change.settings)

    def _others(self, top: str) -> list[str]:
        return [
            other for other in self._planned if other != top and self._repositories[other] == self._repositories[top]
        ]

    def _share(self, top: str) -> None:
        """What is planned for a branch holds in each work tree of its repository."""
        shared = {key: value for key, value in self._planned[top].items() if state.is_shared(key)}
        for other in self._others(top):
            self._planned[other].update(shared)

    def _key(self, change: GitChange, key: str, tool: str) -> None:
        planned = self._planned[change.top]
        current = planned.get(key, "")
        before = change.before[key]
        after = change.after[key]
        name = _name(change.top, key)
        if key == state.STASH and current != after:
            added = set(after.splitlines()) - set(before.splitlines())
            dropped = [line for line in before.splitlines() if line not in after.splitlines()]
            planned[key] = "\n".join(
                dict.fromkeys(line for line in (*dropped, *current.splitlines()) if line not in added)
            )
        elif current == after and not before and planned[state.HEAD] == key and tool not in _MAKE_COMMITS:
            self.left[name] = "it is checked out"
        elif current == after:
            planned[key] = before
            if not after and key in change.reflogs:
                self._reflogs[self._repositories[change.top], key] = change.reflogs[key]
        elif current != before and not key.startswith(state.WORK_TREE):  # that one only follows its own HEAD
            self.left[name] = "it has been changed since"

    def changes(self, comes_back: Callable[[str], bool], *, spare_commits: bool) -> list[GitChange]:
        """With `spare_commits`, branches and stashes stay: they may hold what the history no longer does."""
        staying = [top for top in self._now if top not in self._going]
        hosts = {self._repositories[top]: top for top in staying}
        for top in self._planned:
            if self._repositories[top] not in hosts:
                raise Failure(
                    f"Nothing was done, since only {top} would be left to work in. Undo one change at a time."
                )
        found = [self._change_on_disk(top, spare_commits) for top in staying]
        for (repository, key), returning in self._returning.items():
            found += self._bringing_back(hosts[repository], key, returning, comes_back)
        return [change for change in found if change.after]

    def _change_on_disk(self, top: str, spare_commits: bool) -> GitChange:
        """Work trees that come back are left to `_bringing_back`."""
        now = self._now[top]
        returning = {key: "" for repository, key in self._returning if repository == self._repositories[top]}
        _, wanted = state.differing(now, self._planned[top] | returning)
        if not wanted:
            return self._change(top, {}, {})
        going = {
            key: state.work_tree(key, now[key]) for key in wanted if key.startswith(state.WORK_TREE) and not wanted[key]
        }
        with opened(self._setup, top, self._settings[top]) as repo:
            for lock in state.lock_files(repo):
                raise Failure(f"Nothing was done, since {lock} exists. If no git is running, remove it.")
            if state.STASH in wanted:
                wanted[state.STASH] = self._leave_out_pruned_stashes(repo, top)
            staying = dict.fromkeys(state.without_objects(repo, wanted), _PRUNED)
            staying |= dict.fromkeys(self._used_elsewhere(repo), "another work tree has it checked out")
            git_dirs = {key: linked.snapshot(repo, tree.name) for key, tree in going.items()}
            logs = reflogs.read(repo.layout.common_dir, state.deleted(wanted))
        for key in wanted:
            if spare_commits and (key == state.STASH or key.startswith(state.REF)):
                staying[key] = "it may hold what the history no longer keeps"
            if key in staying:
                self.left[_name(top, key)] = staying[key]
                self._planned[top][key] = now.get(key, "")
        self._share(top)
        change = self._change(top, now, self._planned[top] | returning)
        for (repository, key), log in self._reflogs.items():
            if repository == self._repositories[top] and change.after.get(key):
                logs[key] = log
        return replace(change, git_dirs=git_dirs, reflogs=logs)

    def _leave_out_pruned_stashes(self, repo: Repository, top: str) -> str:
        """Names each of them, and gives the list that is then planned."""
        stashes = [line.partition(" ") for line in self._planned[top].get(state.STASH, "").split("\n") if line]
        missing = repo.missing_objects(commit for commit, _, _ in stashes)
        kept = []
        for commit, _, message in stashes:
            if commit in missing:
                self.left[f"stash {commit[:10]} ({message}) in {top}"] = _PRUNED
            else:
                kept.append(f"{commit} {message}")
        self._planned[top][state.STASH] = "\n".join(kept)
        return self._planned[top][state.STASH]

    def _bringing_back(
        self, host: str, key: str, returning: Returning, comes_back: Callable[[str], bool]
    ) -> list[GitChange]:
        """First its git directory, as it was removed. Then what is taken back in it."""
        top = state.work_tree(key, returning.value).top
        restored = returning.own_values | {key: returning.value}
        planned = state.own_values(self._planned[top]) | {key: self._planned[top][key]}
        _, wanted = state.differing(restored, planned)
        with opened(self._setup, host, self._settings[host]) as repo:
            if state.without_objects(repo, {key: returning.value}):
                self.left[_name(host, key)] = _PRUNED
                return []
            for pruned in state.without_objects(repo, wanted):
                self.left[_name(top, pruned)] = _PRUNED
                planned[pruned] = restored.get(pruned, "")
        registering = self._change(host, {}, {key: returning.value})
        if returning.git_dir:
            registering = replace(registering, git_dirs={key: returning.git_dir})
        if wanted and not comes_back(join(top, ".git")):
            self.left[f"the index and HEAD of {top}"] = "its folder does not come back"
            return [registering]
        return [registering, self._change(top, restored, planned)]

    def _change(self, top: str, before: Values, after: Values) -> GitChange:
        head = self._planned[top][state.HEAD]
        return GitChange(
            top, self._settings[top], *state.differing(before, after), head, self._planned[top].get(head, "")
        )

    def _used_elsewhere(self, repo: Repository) -> set[str]:
        """The branches of work trees that stay, and whose files this undo does not move along."""
        planned = [each for each in linked.work_trees(repo) if each.top in self._planned or each.top in self._going]
        spared = (linked.git_dir(repo, each.name) for each in planned)
        return linked.branches_in_use(repo, but=(repo.layout.git_dir, *spared))


def _name(top: str, key: str) -> str:
    if key.startswith(state.INDEX):
        return f"{join(top, key.removeprefix(state.INDEX))} in the index"
    return f"{key.removeprefix(state.FILE)} in {top}"


def _stash_commits(values: Values) -> set[str]:
    return {line.partition(" ")[0] for line in values.get(state.STASH, "").split("\n") if line}


def _added_work_trees(change: GitChange) -> list[str]:
    return [key for key, before in change.before.items() if key.startswith(state.WORK_TREE) and not before]


def _removed_work_trees(change: GitChange) -> list[str]:
    return [key for key, after in change.after.items() if key.startswith(state.WORK_TREE) and not after]


def new_folders(changes: list[GitChange]) -> set[str]:
    """Of the work trees that one call added, unless they took the place of another."""
    added = {state.work_tree(key, each.after[key]).top for each in changes for key in _added_work_trees(each)}
    removed = {state.work_tree(key, each.before[key]).top for each in changes for key in _removed_work_trees(each)}
    return added - removed


def _has_moved_on(change: GitChange, now: Values) -> str:
    """Why the index and the files of a change no longer go with what is checked out."""
    for key in _removed_work_trees(change):
        if now.get(key) and state.work_tree(key, now[key]).top != state.work_tree(key, change.before[key]).top:
            return "another work tree has taken its name since"
    for key in _added_work_trees(change):
        if now.get(key, "") not in ("", change.after[key]):
            return "its work tree has been used since"
    head = now[state.HEAD]
    if state.HEAD in change.after and head == change.before[state.HEAD]:
        return ""
    touches_work_tree = any(key == state.HEAD or key.startswith(state.INDEX) for key in change.after)
    if touches_work_tree and head != change.head:
        return "something else has been checked out since"
    moved_branch = touches_work_tree and head in change.after and now.get(head, "") != change.before[head]
    if (state.HEAD in change.after or moved_branch) and now.get(head, "") != change.tip:
        return "the branch has new commits since"
    return ""
