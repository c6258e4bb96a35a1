"""What a sandbox gets."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from stockade_sandbox.network import Endpoint


@dataclass(frozen=True)
class Overlay:
    """Host folders that a sandbox sees merged, and that are never written.

    The host's Unix sockets do not work through it.
    """

    lower: tuple[str, ...]  # later folders cover earlier ones; if there are none, the layer alone is shown
    layer: str = ""  # the folder that takes the changes; without one, it is read-only
    read_only: bool = False  # read-only even with a layer, which then serves only to hide paths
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
    waits_for_command: bool = False  # whether it is started without its command, for which the exec shim then waits
    held_databases: tuple[str, ...] = ()  # SQLite files whose -wal and -shm files must outlast the sandbox
    enters_closed_folders: bool = False  # whether it reads this user's files whatever their modes
    changes_closed_folders: bool = False  # whether it writes them too
    # Whether this user's files must be distinguishable from other users', even if this user is `nobody`.
    tells_owners_apart: bool = False
    namespace: tuple[int, ...] = ()  # descriptors of the user namespace to start in, and perhaps of a mount namespace
    masks: Mapping[str, bool] = field(default_factory=dict)  # paths to cover, and whether each is a directory
    home: str | None = None  # what to show at HOME: a host folder, or "" for an empty one
    overlays: Mapping[str, Overlay] = field(default_factory=dict)  # in place of what `read` or `write` would mount
    stand_ins: Mapping[str, str] = field(default_factory=dict)  # a file, and the one to show in its place
    elsewhere: Mapping[str, str] = field(default_factory=dict)  # a place, and the host path to show there, writable
    as_a_whole: bool = False  # whether a cgroup, if available, applies `memory` and `processes` to the whole sandbox
    file_bytes: int | None = None  # the most that one file may have
    pinned: tuple[str, ...] = ()  # paths whose folders cannot be renamed or removed
    untrusted: tuple[str, ...] = ()  # all that the model can write, here or elsewhere: bwrap is not taken from there

    @property
    def needs_channel(self) -> bool:
        """Whether the monitor needs a socket to the exec shim, which sends listeners and then reports readiness."""
        return bool(self.network or self.shared_ports or self.reachable)

    @property
    def needs_exec_shim(self) -> bool:
        """Whether the exec shim must run. It uses our interpreter, which must then be among the paths in `read`."""
        return self.needs_channel or self.landlock or self.renames_folders or self.waits_for_command
