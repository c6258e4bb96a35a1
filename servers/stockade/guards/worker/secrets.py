"""From the files that hold a secret to the facts that hide them, under each of their names."""

import os
from collections.abc import Iterator
from contextlib import suppress

from stockade.guards.finder import Finder
from stockade.guards.secret_files import check_for
from stockade.guards.stamp import Stamp, stamp, unchanged
from stockade.guards.worker.commits import committed
from stockade.guards.worker.contents import Contents
from stockade.guards.worker.examining import Secret, examine
from stockade.guards.worker.links import in_dependency_folder, leads_into_dependencies
from stockade.guards.worker.tree import Tree
from stockade_policy.paths import upwards


class Secrets:
    def __init__(self, tree: Tree, contents: Contents) -> None:
        self._tree = tree
        self._contents = contents
        self._hard_links: dict[str, dict[str, Stamp]] = {}  # by a secret's path: all of its names

    def add_facts(self, finder: Finder) -> None:
        """Add a fact that hides each secret, except committed keys.

        The finder must already have the work trees and the links.
        """
        self._read_linked_dependencies(finder)
        found = dict(self._behind_links(finder)) | self._contents.secrets
        hidden = {
            path: secret for path, secret in found.items() if not finder.files.denial_for(path, "read", is_dir=False)
        }
        for path in list(_committed_keys(finder, hidden)):
            del hidden[path]
        self._find_hard_links(hidden)
        for path, secret in hidden.items():
            for name in (path, *self._hard_links.get(path, ())):
                finder.facts.guarded.add((name, secret.rule))

    def _read_linked_dependencies(self, finder: Finder) -> None:
        linked = {folder for folder, _ in finder.facts.other_names if leads_into_dependencies(finder.files, folder)}
        if changed := linked ^ self._contents.linked:
            self._contents.linked = linked
            self._tree.list_again(changed)

    def _behind_links(self, finder: Finder) -> Iterator[tuple[str, Secret]]:
        """Yield the secrets in link targets, checked by the link's name.

        With `.npmrc -> notes.md`, npm writes its login into the notes.
        """
        files = finder.files
        for link in (link for notable in self._tree.notable.values() for link in notable.links):
            if in_dependency_folder(files, link) or not (check := check_for(link)):
                continue
            end = finder.route(link).end
            is_read_anyway = check == check_for(end) and not in_dependency_folder(files, end)
            if not is_read_anyway and os.path.dirname(end) in self._tree and not os.path.isdir(end):
                finder.consult(end)
                with suppress(OSError):
                    if secret := examine(end, os.lstat(end), check):
                        yield end, secret

    def _find_hard_links(self, secrets: dict[str, Secret]) -> None:
        """Find every name of each secret file.

        The model could have hard-linked a file before the person wrote a secret into it.
        """
        self._hard_links = {path: names for path, names in self._hard_links.items() if path in secrets}
        wanted: dict[str, os.stat_result] = {}
        for path in secrets:
            with suppress(OSError):
                status = os.lstat(path)
                if status.st_nlink == 1:
                    self._hard_links.pop(path, None)
                elif path not in self._hard_links or not unchanged(self._hard_links[path]):
                    wanted[path] = status
        inodes = {status.st_ino for status in wanted.values()}
        self._hard_links |= {path: {} for path in wanted}
        if not wanted:
            return
        for folder in self._tree.folders:
            with suppress(OSError), os.scandir(folder) as listing:
                for entry in listing:
                    if entry.inode() not in inodes:
                        continue
                    for path, status in wanted.items():
                        if os.path.samestat(status, entry.stat(follow_symlinks=False)):
                            self._hard_links[path][entry.path] = stamp(entry.path, follow=False)


def _committed_keys(finder: Finder, secrets: dict[str, Secret]) -> Iterator[str]:
    by_work_tree: dict[str, list[str]] = {}
    for path, secret in secrets.items():
        if not secret.blobs:
            continue
        top = next((folder for folder in upwards(path) if folder in finder.facts.work_trees), None)
        if top:
            by_work_tree.setdefault(top, []).append(path)
    for top, keys in by_work_tree.items():
        public = committed(finder, top, [secrets[path].blobs for path in keys])
        yield from (path for path in keys if secrets[path].blobs & public)
