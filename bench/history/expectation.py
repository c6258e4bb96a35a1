"""What an undo should leave, worked out from snapshots alone.

Changes are taken back from the newest to the oldest. A value goes back if it is still as the change left it. Otherwise
it is someone's later work, and stays.
"""

import os
from pathlib import PurePath

from history.state import STASH_ORDER, Entry
from promise.disk import within


class Expectation:
    def __init__(self, now, events, only=None):
        self.values = dict(now.values)
        self.open_keys = set()  # for which the promise allows several results
        self.open_trees = set()
        for event in reversed(events):
            if event.move and not only:
                self._move_back(*event.move)
            else:
                self._take_back(event, [key for key in event.keys if not only or _is_below(key, only)])

    def is_open(self, key):
        return key in self.open_keys or (key[0] == "path" and any(within(key[1], top) for top in self.open_trees))

    def _take_back(self, event, keys):
        earlier = dict(self.values)
        for key in keys:
            current, before, after = self.values.get(key), event.before.values.get(key), event.after.values.get(key)
            if current == after:
                self._set(key, before)
            elif current == before:
                continue
            elif key == STASH_ORDER:
                self.open_keys.add(key)
            elif key[0] == "path" and current and after:
                self._merge(key, current, before, after)
        self._keep_folders(earlier)

    def _set(self, key, value):
        if value is None:
            self.values.pop(key, None)
        else:
            self.values[key] = value

    def _merge(self, key, current, before, after):
        if current.kind != after.kind:
            return
        if not before or before.kind != after.kind:
            if current.content == after.content:  # only its mode or attributes are someone else's
                self.open_keys.add(key)
            return
        fields = []
        for field, now, old, new in zip(Entry._fields, current, before, after, strict=True):
            if now in (old, new):
                fields.append(old)
            elif old == new:
                fields.append(now)
            elif field == "content" and current.kind == "file" and new and now.count(new) == 1:
                fields.append(now.replace(new, old))  # lines were added at its start or end
            else:
                fields.append(now)
                self.open_keys.add(key)
        self.values[key] = Entry(*fields)

    def _keep_folders(self, earlier):
        """A folder stays for what is in it, and is made again for what comes back into it."""
        for kind, name in list(self.values):
            while kind == "path" and (name := os.path.dirname(name)) and (kind, name) not in self.values:
                self.values[kind, name] = earlier.get((kind, name)) or Entry("folder", b"", (0o755, b""), ())
                self.open_keys.add((kind, name))

    def _move_back(self, source, destination):
        """Later work goes along."""
        is_blocked = ("path", source) in self.values or ("path", destination) not in self.values
        is_unsure = any(
            within(top, end) or within(end, top) for top in self.open_trees for end in (source, destination)
        )
        if is_blocked or is_unsure:
            self.open_trees |= {source, destination}
            self.open_keys |= {("path", str(above)) for above in PurePath(source).parents}  # they stay for its sake
            return

        def moved(key):
            is_moved = key[0] == "path" and within(key[1], destination)
            return ("path", source + key[1].removeprefix(destination)) if is_moved else key

        self.values = {moved(key): value for key, value in self.values.items()}
        self.open_keys |= set(map(moved, self.open_keys))
        self._keep_folders({})


def _is_below(key, path):
    return key[0] in ("path", "index") and within(key[1], path)
