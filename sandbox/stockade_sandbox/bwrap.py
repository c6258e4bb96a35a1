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
_ORIGINAL_NOFILE, _ = resource.getrlimit(resource.RLIMIT_NOFILE)  # before an HTTP server raises its own
# These are covered with empty folders. Container images keep projects in the first two, and services keep their
# sockets in the others.
_COVERED_SYSTEM_FOLDERS = ("/usr/src", "/usr/local/src", "/usr/var/run", "/usr/local/var/run")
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
    """Return the arguments for `bwrap`.

    `launch.py` adds only descriptors: it passes `opened`, which replaces the source path of a mount with one.
    """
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
    # Make these read-only: they are backed by memory, which a program could fill by writing to them.
    for path in ("/proc", "/dev", "/", *_COVERED_SYSTEM_FOLDERS, *spec.masks):
        if (path == "/" or path in mounts) and not _is_bind_mount(mounts, path):
            argv += ["--remount-ro", path]
    for path, overlay in spec.overlays.items():
        if overlay.read_only or not overlay.layer:
            argv += ["--remount-ro", path]
    return [*argv, "--chdir", spec.directory, "--", *limited(spec, command, processes=True)]


def fork_server_argv(read: tuple[str, ...], links: Links, command: Sequence[str]) -> list[str]:
    """Return the arguments for the fork server's sandbox, which has nothing writable and no grant.

    To enter other sandboxes it needs one capability, no seccomp filter and the host's process ids. So it gets no /proc.
    """
    mounts = _mounts(SandboxSpec(memory=0, processes=0, read=read, links=links), [])
    argv = [f"--unshare-{namespace}" for namespace in _NAMESPACES if namespace != "pid"]
    argv += ["--cap-drop", "ALL", "--cap-add", "CAP_SYS_ADMIN", "--new-session", "--die-with-parent"]
    for path in sorted(mounts):
        if mounts[path][0] in ("--ro-bind", "--symlink"):
            argv += mounts[path]
    return [*argv, "--remount-ro", "/", "--chdir", "/", "--setenv", "LC_ALL", "C.UTF-8", "--", *command]


def _mounts(spec: SandboxSpec, size: list[str]) -> Mounts:
    """Return every mount of the sandbox. For one path, a later step here replaces an earlier one."""
    granted = {*spec.read, *spec.write}
    system, system_links = _system_paths_and_links()
    mounts = {"/tmp": [*size, "--tmpfs", "/tmp"]}
    mounts |= {
        path: ["--tmpfs", path] for path in _COVERED_SYSTEM_FOLDERS if os.path.isdir(path) and not os.path.islink(path)
    }
    mounts |= {path: ["--ro-bind", path, path] for path in system if not _nearest_above(path, system)}
    mounts = {path: options for path, options in mounts.items() if not _nearest_above(path, granted)}
    mounts |= {path: ["--bind", path, path] for path in spec.write}
    mounts |= {path: ["--bind", source, path] for path, source in spec.elsewhere.items()}
    mounts |= {path: ["--bind", source_of(spec.overlays, path), path] for path in spec.overlays}
    for path in sorted(set(spec.read) - set(spec.overlays)):
        parent = _nearest_above(path, mounts)
        already_read_only = parent and path not in mounts and mounts[parent][0] == "--ro-bind"
        if not already_read_only:
            mounts[path] = ["--ro-bind", path, path]
    # A device cannot be opened on these mounts, so reading a covered file is an error and not an empty text.
    # /dev/null is not used, since a program that watches the file would get an event for every write to it on the host.
    for path, is_dir in spec.masks.items():
        mounts[path] = ["--tmpfs", path] if is_dir else ["--ro-bind", "/dev/full", path]
    mounts |= {path: ["--ro-bind", source, path] for path, source in spec.stand_ins.items()}
    mounts |= {path: ["--bind", path, path] for path in _folders_to_pin(mounts, spec)}
    # A copy on the read-only root is much quicker to make than a mount.
    mounts |= {
        path: ["--file", "FD", path] for path in spec.data if path not in mounts and not _nearest_above(path, mounts)
    }
    mounts |= {"/proc": ["--proc", "/proc"], "/dev": ["--dev", "/dev"]}
    if spec.home is not None:
        mounts[HOME] = ["--bind", spec.home, HOME] if spec.home else [*size, "--tmpfs", HOME]
        mounts["/dev/shm"] = [*size, "--tmpfs", "/dev/shm"]
    for link, target in (*system_links, *spec.links):
        if link not in mounts and not _is_bind_mount(mounts, _nearest_above(link, mounts)):
            mounts[link] = ["--symlink", target, link]
    return mounts


@cache
def _system_paths_and_links() -> tuple[tuple[str, ...], Links]:
    return trace(path for path in SYSTEM if os.path.exists(path))


def _is_bind_mount(mounts: Mounts, path: str | None) -> bool:
    return path in mounts and "bind" in mounts[path][0]


def limited(spec: SandboxSpec, command: Sequence[str], *, processes: bool) -> list[str]:
    """Wrap the command in `prlimit`.

    The limits are set inside the sandbox, where the process count starts from zero.
    """
    limits = [f"--data={_within_hard_limit(resource.RLIMIT_DATA, spec.memory)}", "--core=0"]
    if resource.getrlimit(resource.RLIMIT_NOFILE)[0] > _ORIGINAL_NOFILE:
        limits.append(f"--nofile={_ORIGINAL_NOFILE}:")
    if spec.file_bytes:
        limits.append(f"--fsize={_within_hard_limit(resource.RLIMIT_FSIZE, spec.file_bytes)}")
    if processes:
        limits.append(f"--nproc={_within_hard_limit(resource.RLIMIT_NPROC, spec.processes)}")
    return ["/usr/bin/prlimit", *limits, "--", *command]


def _within_hard_limit(kind: int, wanted: int) -> int:
    """Return `wanted`, capped by the hard limit, which cannot be raised."""
    _, hard = resource.getrlimit(kind)
    return wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)


def _nearest_above(path: str, others: Iterable[str]) -> str | None:
    """The nearest of `others` above `path`."""
    while path != "/":
        path = os.path.dirname(path)
        if path in others:
            return path
    return None


def _folders_to_pin(mounts: Mounts, spec: SandboxSpec) -> Iterator[str]:
    """Yield the folders between a writable mount and a mount inside it.

    They are made mount points, so that a program cannot rename one to move the inner mount out of the way.
    """
    for path in [*mounts, *spec.pinned]:
        parent = _nearest_above(path, mounts)
        if parent and mounts[parent][0] == "--bind" and parent not in spec.overlays:
            while (path := os.path.dirname(path)) != parent:
                yield path
