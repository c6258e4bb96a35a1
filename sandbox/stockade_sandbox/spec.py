"""What a sandbox gets."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from stockade_sandbox.network import Endpoint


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
    unix_sockets: bool = False
    masks: Mapping[str, bool] = field(default_factory=dict)  # paths to cover, and whether each is a directory
    home: str | None = None  # what to show at HOME: a host folder, or "" for an empty one
    layers: Mapping[str, str] = field(default_factory=dict)  # a path of `write`, and the folder that takes its changes
    file_bytes: int | None = None  # the most that one file may have
    pinned: tuple[str, ...] = ()  # paths whose folders cannot be renamed or removed
    untrusted: tuple[str, ...] = ()  # all that the model can write, here or elsewhere: bwrap is not taken from there
