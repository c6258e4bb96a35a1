"""Where on this machine the model could have written, under any server that Stockade knows of."""

import glob
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from stockade.history import descriptions
from stockade_policy.loading import load, users
from stockade_policy.loading.reader import PolicyError, Reader
from stockade_policy.paths import join
from stockade_sandbox.links import follow


def _policies_in(folder: str) -> list[str]:
    return glob.glob(join(glob.escape(folder), "*.y*ml"))


def _grants_of_policies(root: str) -> Iterator[str]:
    files = [*_policies_in(join(root, ".stockade")), *_policies_in(load.config_folder())]
    for file in filter(os.path.isfile, [*files, os.environ.get("STOCKADE_POLICY", "")]):
        with suppress(PolicyError):  # such as an unset variable; a server that ran with it has left a history
            yield from load.write_grants(Reader(file, users.spelt(load.local_user())).read())


def _grants_of_histories(own_folders: Iterable[str]) -> Iterator[str]:
    """These also tell of servers that had no policy file."""
    for folder in own_folders:
        if os.path.basename(folder) == "history":
            for _, about in descriptions.read_descriptions(
                str(path.with_suffix("")) for path in Path(folder).glob("*.json")
            ):
                yield from about.files.write_roots


class Writable:
    def __init__(self, root: str, more: Iterable[str] = ()) -> None:
        own = load.written_by_programs(load.usual_state_folder())
        self.places = list(dict.fromkeys([root, *more, *own, *_grants_of_policies(root), *_grants_of_histories(own)]))

    def on_the_way_to(self, path: str) -> str | None:
        """The first such place that the path lies in or leads through. A project with a policy of its own is one."""
        for step in follow(path, self.places).steps:
            if step in self.places or (step != str(Path.home()) and os.path.isfile(f"{step}/.stockade/policy.yaml")):
                return step
        return "/" if "/" in self.places else None
