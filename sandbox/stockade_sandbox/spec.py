"""What a sandbox gets."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from stockade_sandbox.network import Endpoint


@dataclass(frozen=True)
class Overlay:
    """Host folders that are seen as one, and never written. No socket of the host answers through it."""

    lower: tuple[str, ...]  # the later ones lie on top; with none, its layer is shown as it is
    layer: str = ""  # the folder that takes the changes; without one, it is read-only
    read_only: bool = False  # although it has a layer, which then only hides things
    mounted_at: str = ""  # in the sandbox's `namespace`, if it is mounted already


@dataclass(frozen=True)
class SandboxSpec:
    """All that one sandbox gets. The deepest path wins, and on one path `read` beats `write`."""

    memory: int
    processes: int
    read: tuple[str, ...] = ()  # free of symbolic links, as are those of `write`
    write: tuple[str, ...] = ()
    links: tuple[tuple[str, str], ...] = ()  # a link to make, and its target
    env: Mapping[str, str] = field(default_factory=dict)
    directory: str = "/"
    tmp_bytes: int = 64 << 20
    data: Mapping[str, bytes] = field(default_factory=dict)  # read-only files to make, such as /etc/passwd
    network: tuple[Endpoint, ...] = ()  # through the relay
    proxies: Mapping[Endpoint, str] = field(default_factory=dict, repr=False)  # in place of the environment's
    shared_ports: tuple[int, ...] = ()  # of other sandboxes, which appear on its loopback
    reachable: bool = False  # whether the monitor can listen and connect on its loopback
    unix_sockets: bool = False
    landlock: bool = False  # whether Landlock keeps it from Unix sockets that it did not make
    renames_folders: bool = False  # whether the exec shim stays, and renames the folders that an overlay will not
    held_databases: tuple[str, ...] = ()  # SQLite files, whose companions must not be deleted while it runs
    enters_closed_folders: bool = False  # whether it reads this user's files whatever their modes
    changes_closed_folders: bool = False  # whether it writes them too
    tells_owners_apart: bool = False  # whether this user's files must look different from all others', also for nobody
    namespace: tuple[int, int] | None = None  # descriptors of the user and mount namespaces to start in
    masks: Mapping[str, bool] = field(default_factory=dict)  # paths to cover, and whether each is a directory
    home: str | None = None  # what to show at HOME: a host folder, or "" for an empty one
    overlays: Mapping[str, Overlay] = field(default_factory=dict)  # in place of what `read` or `write` would mount
    stand_ins: Mapping[str, str] = field(default_factory=dict)  # a file, and the one to show in its place
    elsewhere: Mapping[str, str] = field(default_factory=dict)  # a place, and the host path to show there, writable
    as_a_whole: bool = False  # whether `memory` and `processes` also hold for all of it together, where they can
    file_bytes: int | None = None  # the most that one file may have
    pinned: tuple[str, ...] = ()  # paths whose folders cannot be renamed or removed
    untrusted: tuple[str, ...] = ()  # all that the model can write, here or elsewhere: bwrap is not taken from there

    @property
    def needs_channel(self) -> bool:
        """To the exec shim, which then also tells when the sandbox is complete."""
        return bool(self.network or self.shared_ports or self.reachable)

    @property
    def needs_exec_shim(self) -> bool:
        """It runs on our interpreter, which must then be among the paths to read."""
        return self.needs_channel or self.landlock or self.renames_folders
