"""Judging what a call has really staged and committed, by the index and the commits from before and after."""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from stockade.git.worker import guard, published, stored_secrets
from stockade.git.worker.guard import differences
from stockade.git.worker.index import Index
from stockade.git.worker.repository import Repository
from stockade.git.worker.saved import state
from stockade.guards.facts import GIT_DIRECTORY
from stockade.guards.git_directories import MARKERS, would_complete
from stockade.guards.secret_rules import PRIVATE_KEY
from stockade_policy.paths import join

_MARKER = re.compile(rf"(?<![^/])(?:{'|'.join(MARKERS)})(?![^/])", re.IGNORECASE)
_RAW = ("--raw", "-z", "--no-abbrev", "--no-renames")


class Verdict(NamedTuple):
    guarded: dict[str, str]  # the paths that need the person's approval, each with its rule
    exempt: set[str]  # guarded paths that may change without a question
    question_ids: list[str]  # the ids for which the answer holds


class _Committed(NamedTuple):
    commit: str
    path: str
    version: str  # as `Index.version` spells it


class Review:
    def __init__(self, repo: Repository, before: state.Values, index: Index, *, writes_work_tree: bool) -> None:
        """Create the review before git runs, and call `finish` afterwards."""
        self._repo = repo
        self._before = before
        self._index_before = index
        self._writes_work_tree = writes_work_tree
        self._incoming = incoming = repo.intent.incoming if repo.job.trusted_remotes else None
        self._edited_before: set[str] = set()
        if repo.intent.takes_whole_commits:
            self._note_off_branch_secrets()
        if incoming:
            self._edited_before.update(differences(repo, "--"))
        if incoming and incoming.back_to:
            self._edited_before.update(differences(repo, "--cached", incoming.commit, "--"))

    def _note_off_branch_secrets(self) -> None:
        """Note the secrets in source commits that are on no branch.

        A key in a stash would be shown as a test key, once a branch or HEAD reached it.
        """
        repo = self._repo
        on_branches = {value for key, value in self._before.items() if key.startswith(state.REF) and key != state.STASH}
        off_branch = stored_secrets.off_the_branches(repo, set(repo.intent.sources) - on_branches)
        changes = stored_secrets.changed_by(repo, off_branch)
        stored_secrets.note_moved(
            repo, (blob for change in changes for blob in stored_secrets.blobs_in(*change)), off_branch
        )

    @cached_property
    def _unstaged(self) -> guard.Differences:
        return differences(self._repo, "--")

    def finish(self, after: state.Values, index: Index) -> Verdict:
        repo = self._repo
        intent = repo.intent
        start = state.tip(self._before)
        committed = list(self._committed(start, state.tip(after)))
        changed = index.paths_changed_since(self._index_before)
        restaged = {path for path in changed if index.version(path) != self._index_before.version(path)}
        paths = set(intent.concerns)
        if self._writes_work_tree:
            paths |= restaged
            arrived = ((path, blob) for path in restaged for blob in stored_secrets.ids_in(index.version(path)))
            stored_secrets.note_moved(repo, map(stored_secrets.Blob._make, arrived))
        else:
            paths.update(self._staged_unlike_disk(restaged, index))
        suspects = set(guard.possibly_guarded(repo, {each.path for each in committed}))
        for each in committed:
            if each.path in suspects and not self._is_on_disk(each.path, each.version, index):
                paths.add(each.path)
        paths.update(self._keys_between(start, state.tip(after)))
        guarded = guard.guarded(repo, paths)
        if self._writes_work_tree:
            guard.check_filters(repo, restaged, staging=False)
        exempt = guard.only_submodules(repo, guarded, [start, *intent.sources]) | self._team_versions(guarded)
        guarded = {path: rule for path, rule in guarded.items() if path not in exempt}
        guarded |= dict.fromkeys(self._git_directories(restaged, committed, index, state.tip(after)), GIT_DIRECTORY)
        versions = [index.version(path) for path in sorted(guarded)]
        return Verdict(guarded, exempt, [*intent.sources, *versions])

    def _committed(self, start: str, end: str) -> Iterator[_Committed]:
        """Yield each change in the commits that the call has made."""
        repo = self._repo
        known = [commit for commit in (start, *repo.intent.sources) if commit]
        if not end or end in known:
            return
        if self._writes_work_tree:
            span = "".join(f"{line}\n" for line in (end, *(f"^{commit}" for commit in known))).encode()
            fields = repo.run_fields(
                "log", *_RAW, "--root", "--diff-merges=first-parent", "--format=%H", "--stdin", stdin=span
            )
        else:  # one commit, which may be an amended one
            fields = [end, *repo.run_fields("diff-tree", "-r", *_RAW, start or repo.empty_tree(), end)]
        commit = ""
        rest = iter(fields)
        for field in rest:
            if field.lstrip().startswith(":"):
                _, mode, _, blob, status = field.split()
                yield _Committed(commit, next(rest), "" if status == "D" else f"{mode} {blob}")
            else:
                commit = field.strip() or commit

    def _keys_between(self, start: str, end: str) -> list[str]:
        """Return the hidden private keys that differ between two commits.

        A key is shown once HEAD has it, so committing one that the person staged by mistake would reveal it.
        """
        repo = self._repo
        hides_a_key = any(PRIVATE_KEY.endswith(f"[{pattern.text}]") for pattern in repo.files.hiding.patterns)
        if not hides_a_key or end in ("", start):
            return []
        changed = differences(repo, start or repo.empty_tree(), end, "--")
        return [path for path in changed if repo.hidden(path) and repo.decide(path).rule == PRIVATE_KEY]

    def _is_on_disk(self, path: str, version: str, index: Index) -> bool:
        if version != index.version(path):
            return False
        if not version:
            return not os.path.lexists(join(self._repo.work_tree, path))
        return path not in self._unstaged

    def _staged_unlike_disk(self, restaged: Collection[str], index: Index) -> list[str]:
        """Return the guarded paths that are now staged in a version which is neither the disk's nor HEAD's."""
        suspects = guard.possibly_guarded(self._repo, restaged)
        unlike = [path for path in suspects if not self._is_on_disk(path, index.version(path), index)]
        staged = differences(self._repo, "--cached", "--") if unlike else {}
        return [path for path in unlike if path in staged]

    def _team_versions(self, guarded: Collection[str]) -> set[str]:
        """Return the protected files whose old and new versions are both the team's."""
        repo = self._repo
        if not (incoming := self._incoming) or not guarded:
            return set()
        unlike = differences(repo, "--cached", incoming.back_to or incoming.commit, "--")
        paths = set(guarded).difference(self._edited_before, self._unstaged, unlike)
        paths = guard.team_versions(repo, incoming.commit, paths, or_older=incoming.with_history)
        if incoming.back_to:  # an abort removes `incoming`'s version, and restores what was there before
            return paths
        old_versions = {path: version for path in paths if (version := self._index_before.version(path))}
        return paths - published.unknown_to_team(repo, old_versions)

    def _git_directories(
        self, restaged: Collection[str], committed: list[_Committed], index: Index, end: str
    ) -> set[str]:
        """Return the git directories that the call has added to, in the index or in a commit.

        Any checkout would put them on the disk, where git could run programs that they name.
        """
        repo = self._repo
        changed = {*restaged, *(each.path for each in committed)}
        indexed = set(filter(index.value, changed))
        found = _git_directories_in(repo, index.paths_containing(MARKERS), indexed) if indexed else set()
        # A file named HEAD counts whatever it holds: a checkout can change its encoding, and the rest of a git
        # directory can be added later.
        found.update(path for path in restaged if os.path.basename(path) == "HEAD" and path in indexed)
        intermediate_commits = {each.commit for each in committed if each.commit != end and _MARKER.search(each.path)}
        for commit in intermediate_commits:
            tree = repo.run_fields("ls-tree", "-r", "-z", "--name-only", commit)
            added = [each.path for each in committed if each.commit == commit and each.version]
            found |= _git_directories_in(repo, tree, added)
        return found


def _git_directories_in(repo: Repository, tree: Iterable[str], changed: Collection[str]) -> set[str]:
    """Return the folders above changed paths that are git directories, in the tree alone or together with the disk."""
    markers: dict[str, set[str]] = {}
    for path in filter(_MARKER.search, tree):
        for found in _MARKER.finditer(path):
            markers.setdefault(path[: found.start()], set()).add(found[0])
    complete = (folder for folder, names in markers.items() if would_complete(join(repo.top, folder), names))
    return {folder or "./" for folder in complete if any(path.startswith(folder) for path in changed)}
