"""A specification to a `bwrap` command line. Whatever a sandbox can see is decided in `bwrap_argv`."""

import os
import resource
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache

from stockade_sandbox.layers import source_of
from stockade_sandbox.links import Links, trace
from stockade_sandbox.spec import SandboxSpec

SYSTEM = (
    "/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64",
    "/etc/ld.so.cache", "/etc/alternatives", "/etc/localtime",
)  # fmt: skip
CERTIFICATES = (
    "/etc/ssl/certs",
    "/etc/ssl/cert.pem",
    "/etc/pki/tls/certs",
    "/etc/pki/ca-trust",
    "/etc/ca-certificates",
)
HOME = "/run/stockade-home"
SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin"
# Container images keep projects in the first two, and services their sockets in the others.
_DESCRIPTORS, _ = resource.getrlimit(resource.RLIMIT_NOFILE)  # as it was before an HTTP server raised its own
_NOT_SYSTEM = ("/usr/src", "/usr/local/src", "/usr/var/run", "/usr/local/var/run")
_UNMAPPED_ID = 65534  # a sandbox shows every other user and group as this one
_NAMESPACES = ("user", "pid", "net", "ipc", "uts", "cgroup")

Mounts = dict[str, list[str]]  # each place in the sandbox, and the options that fill it


def bwrap_argv(
    spec: SandboxSpec,
    command: Sequence[str],
    *,
    sized_tmp: bool = True,
    opened: Callable[[list[str]], list[str]] = list,
) -> list[str]:
    """The arguments for `bwrap`. `launch` adds only descriptors, and `opened` swaps a mount's source for one."""
    mounts = _mounts(spec, ["--size", str(spec.tmp_bytes)] if sized_tmp else [])
    argv = [f"--unshare-{namespace}" for namespace in _NAMESPACES]
    argv += ["--cap-drop", "ALL", "--new-session", "--die-with-parent", "--hostname", "stockade"]
    if spec.enters_closed_folders:  # in a user namespace, this covers only the user's own files
        argv += ["--cap-add", "CAP_DAC_READ_SEARCH"]
    if spec.changes_closed_folders:
        argv += ["--cap-add", "CAP_DAC_OVERRIDE"]
    for option, own in ("--uid", os.getuid()), ("--gid", os.getgid()):
        if spec.tells_owners_apart and own == _UNMAPPED_ID:
            argv += [option, str(_UNMAPPED_ID - 1)]
    for path in sorted(mounts):
        argv += opened(mounts[path])
    # These are backed by memory, so whatever is left writable could fill it.
    for path in ("/proc", "/dev", "/", *_NOT_SYSTEM, *spec.masks):
        if (path == "/" or path in mounts) and not _shows_the_host(mounts, path):
            argv += ["--remount-ro", path]
    for path, overlay in spec.overlays.items():
        if overlay.read_only or not overlay.layer:
            argv += ["--remount-ro", path]
    return [*argv, "--chdir", spec.directory, "--", *limited(spec, command, processes=True)]


def _mounts(spec: SandboxSpec, size: list[str]) -> Mounts:
    granted = {*spec.read, *spec.write}
    system, system_links = _system()
    mounts = {"/tmp": [*size, "--tmpfs", "/tmp"]}
    mounts |= {path: ["--tmpfs", path] for path in _NOT_SYSTEM if os.path.isdir(path) and not os.path.islink(path)}
    mounts |= {path: ["--ro-bind", path, path] for path in system if not _holder(path, system)}
    mounts = {path: how for path, how in mounts.items() if not _holder(path, granted)}
    mounts |= {path: ["--bind", path, path] for path in spec.write}
    mounts |= {path: ["--bind", source, path] for path, source in spec.elsewhere.items()}
    mounts |= {path: ["--bind", source_of(spec.overlays, path), path] for path in spec.overlays}
    for path in sorted(set(spec.read) - set(spec.overlays)):
        holder = _holder(path, mounts)
        already_read_only = holder and path not in mounts and mounts[holder][0] == "--ro-bind"
        if not already_read_only:
            mounts[path] = ["--ro-bind", path, path]
    # A device cannot be opened on these mounts, so reading a covered file is an error and not an empty text.
    # Not /dev/null: a program that watches the file would hear of every write to that, on the host too.
    for path, is_dir in spec.masks.items():
        mounts[path] = ["--tmpfs", path] if is_dir else ["--ro-bind", "/dev/full", path]
    mounts |= {path: ["--ro-bind", source, path] for path, source in spec.stand_ins.items()}
    mounts |= {path: ["--bind", path, path] for path in _pins(mounts, spec)}
    # A copy on the read-only root is much quicker to make than a mount.
    mounts |= {path: ["--file", "FD", path] for path in spec.data if path not in mounts and not _holder(path, mounts)}
    mounts |= {"/proc": ["--proc", "/proc"], "/dev": ["--dev", "/dev"]}
    if spec.home is not None:
        mounts[HOME] = ["--bind", spec.home, HOME] if spec.home else [*size, "--tmpfs", HOME]
        mounts["/dev/shm"] = [*size, "--tmpfs", "/dev/shm"]
    for link, target in (*system_links, *spec.links):
        if link not in mounts and not _shows_the_host(mounts, _holder(link, mounts)):
            mounts[link] = ["--symlink", target, link]
    return mounts


@cache
def _system() -> tuple[tuple[str, ...], Links]:
    return trace(path for path in SYSTEM if os.path.exists(path))


def _shows_the_host(mounts: Mounts, path: str | None) -> bool:
    return path in mounts and "bind" in mounts[path][0]


def limited(spec: SandboxSpec, command: Sequence[str], *, processes: bool) -> list[str]:
    """Limits are set inside, where the process count starts from zero."""
    limits = [f"--data={_at_most(resource.RLIMIT_DATA, spec.memory)}", "--core=0"]
    if resource.getrlimit(resource.RLIMIT_NOFILE)[0] > _DESCRIPTORS:
        limits.append(f"--nofile={_DESCRIPTORS}:")
    if spec.file_bytes:
        limits.append(f"--fsize={_at_most(resource.RLIMIT_FSIZE, spec.file_bytes)}")
    if processes:
        limits.append(f"--nproc={_at_most(resource.RLIMIT_NPROC, spec.processes)}")
    return ["/usr/bin/prlimit", *limits, "--", *command]


def _at_most(kind: int, wanted: int) -> int:
    """The machine's own limit cannot be raised."""
    _, hard = resource.getrlimit(kind)
    return wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)


def _holder(path: str, others: Iterable[str]) -> str | None:
    """The nearest of `others` above `path`."""
    while path != "/":
        path = os.path.dirname(path)
        if path in others:
            return path
    return None


def _pins(mounts: Mounts, spec: SandboxSpec) -> Iterator[str]:
    """The folders between a writable mount and a mount inside it. As mount points, they cannot be renamed."""
    for path in [*mounts, *spec.pinned]:
        holder = _holder(path, mounts)
        if holder and mounts[holder][0] == "--bind" and holder not in spec.overlays:
            while (path := os.path.dirname(path)) != holder:
                yield path
