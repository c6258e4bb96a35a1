"""A repository's objects, together with those that the history has kept for it."""

import os
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path

from stockade.calls.tool import Failure
from stockade.git.job import NEW_OBJECTS
from stockade.git.worker.repository import Repository
from stockade.git.worker.saved import unreachable
from stockade_policy.paths import join


class KeptObjects:
    """The history's packs are opened only when the repository lacks an object."""

    def __init__(self, repo: Repository, anchors: set[str], packs: Callable[[], Iterable[bytes | str]]) -> None:
        """`repo` must have a private object store in front of the real one.

        Every object that `anchors` reach is assumed to be present.
        """
        assert repo.job.layer
        self.repo = repo
        self._store = join(repo.job.layer.scratch, NEW_OBJECTS)
        self._anchors = anchors
        self._packs = packs
        self._known_complete = set(anchors)
        self._opened_packs: set[bytes | str] = set()
        self._shallow = set(unreachable.shallow_commits(repo))
        self._lost_shallow: set[str] = set()
        stores = (join(repo.layout.common_dir, "objects"), *repo.layout.alternates)
        self._is_partial = any(any(Path(store).glob("pack/*.promisor")) for store in stores)
        if self._is_partial:
            repo.forced_settings.append(("remote.stockade.promisor", "true"))

    def add_shallow(self, commits: Iterable[str]) -> None:
        """Note commits at which a shallow clone's history once ended. `git gc` forgets that along with the commit."""
        if unknown := set(commits) - self._shallow - self._lost_shallow:
            self._lost_shallow |= self._lacking_in_repository(unknown)
            self.repo.end_history_at(self._shallow | self._lost_shallow)

    def _lacking_in_repository(self, commits: set[str]) -> set[str]:
        with self.repo.only_real_objects():
            return self.repo.missing_objects(commits)

    def missing(self, ids: Iterable[str]) -> set[str]:
        """Return the ids that cannot be restored together with all the objects that they reach."""
        asked = sorted(set(ids) - self._known_complete)
        if not asked:
            return set()
        missing = self._incomplete(asked)
        if missing and self._open_packs():
            missing = self._incomplete(sorted(missing))
        self._known_complete.update(set(asked) - missing)
        return missing

    def _incomplete(self, ids: list[str]) -> set[str]:
        if self._is_partial:  # objects that a partial clone's remote has promised need not be here
            return unreachable.incomplete_tips(self.repo, ids, self._anchors, ["--exclude-promisor-objects"])
        absent = self.repo.missing_objects(ids)
        return absent | unreachable.incomplete_tips(
            self.repo, [each for each in ids if each not in absent], self._anchors, []
        )

    def _open_packs(self) -> bool:
        """Add the history's packs to the private store. Return False if every pack had been tried already."""
        new = [pack for pack in self._packs() if pack not in self._opened_packs]
        os.makedirs(join(self._store, "pack"), exist_ok=True)
        for pack in new:
            self._opened_packs.add(pack)
            with suppress(Failure, OSError):  # the pack is damaged, or from a repository with another kind of hash
                self.repo.run("index-pack", "--stdin", stdin=pack if isinstance(pack, bytes) else Path(pack))
        return bool(new)

    def supply(self, ids: Collection[str], store: str) -> set[str]:
        """Pack into `store` the objects that the ids reach and that only the history has.

        Return the shallow commits among them.
        """
        if not self._opened_packs or not ids:
            return set()
        os.makedirs(join(store, "pack"), exist_ok=True)
        present = set(ids) - self.repo.missing_objects(ids)
        span = unreachable.revision_input(present, self._anchors)
        listed = self.repo.run("rev-list", "--objects", "--missing=allow-any", "--stdin", stdin=span)
        self.repo.run("pack-objects", "--local", "--non-empty", "--quiet", join(store, "pack/pack"), stdin=listed)
        return self._lost_shallow.intersection(os.fsdecode(listed).split("\n"))

    def is_reachable(self, commit: str, ends: Iterable[str]) -> bool:
        """Return whether the commit is reachable from one of `ends`, or from a remote-tracking branch."""
        words = ("rev-list", "-1", "--ignore-missing", "--stdin", "--not", "--remotes")
        unreached = self.repo.run(*words, stdin=unreachable.revision_input([commit], ends), codes=(0, 128))
        return not unreached and self.repo.exit_status == 0

    def paths_changed(self, before: str, after: str) -> list[str]:
        """Return the paths that differ between two commits. An empty `before` stands for the empty tree."""
        self.missing(filter(None, (before, after)))  # opens the history's packs if they are needed
        return self.repo.run_fields("diff-tree", "-r", "-z", "--name-only", before or self.repo.empty_tree(), after)
