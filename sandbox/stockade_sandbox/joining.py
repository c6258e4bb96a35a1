"""Making a forked process the equal of one that bubblewrap has started.

Nothing is decided here. All is copied from that process, the placeholder, and the two are then compared.
"""

import ctypes
import os
import resource
import time

from stockade_sandbox.descriptors import checked

PLACEHOLDER = "/proc/2"  # in a sandbox, bubblewrap is process 1 and its command is process 2
NAMESPACES = {
    "mnt": 0x00020000, "cgroup": 0x02000000, "uts": 0x04000000, "ipc": 0x08000000,
    "user": 0x10000000, "pid": 0x20000000, "net": 0x40000000,
}  # fmt: skip

_COMPARED = (
    "Umask", "Uid", "Gid", "Groups", "CapInh", "CapPrm", "CapEff", "CapBnd", "CapAmb",
    "NoNewPrivs", "Seccomp", "Seccomp_filters",
)  # fmt: skip
_KINDS_OF_LIMIT = 16
_CAPABILITY_VERSION_3 = 0x20080522
_PR_SET_NAME = 15
_PR_SET_SECCOMP = 22
_PR_CAPBSET_DROP = 24
_PR_SET_NO_NEW_PRIVS = 38
_PR_CAP_AMBIENT = 47
_PR_CAP_AMBIENT_RAISE = 2
_SECCOMP_MODE_FILTER = 2
_BPF_INSTRUCTION_BYTES = 8

_libc = ctypes.CDLL(None, use_errno=True)
_libc.prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]


def enter(pidfd: int, namespaces: int = sum(NAMESPACES.values())) -> None:
    """Enter a process's namespaces, all or none. Only children that are forked afterwards are among its processes."""
    checked(_libc.setns(pidfd, namespaces))


def set_name(name: str) -> None:
    """Set the name that `ps` and `top` show. The kernel keeps 15 bytes of it."""
    buffer = ctypes.create_string_buffer(name.encode())
    _prctl(_PR_SET_NAME, ctypes.addressof(buffer))


def become_like_placeholder(seccomp_rules: bytes) -> None:
    """Take on the placeholder's environment, limits and rights. Raises unless the two are then confined alike."""
    status = _status(PLACEHOLDER)
    os.environb.clear()
    for variable in _read(f"{PLACEHOLDER}/environ").split(b"\0")[:-1]:
        name, _, value = variable.partition(b"=")
        os.environb[name] = value
    time.tzset()
    os.chdir(f"{PLACEHOLDER}/cwd")
    os.umask(int(status["Umask"], 8))
    for kind in range(_KINDS_OF_LIMIT):
        resource.setrlimit(kind, resource.prlimit(2, kind))
    _take_capabilities(status)
    _prctl(_PR_SET_NO_NEW_PRIVS, 1)
    _install_filter(seccomp_rules)
    wanted, own = _confinement(PLACEHOLDER), _confinement("/proc/self")
    if differing := [name for name in wanted if own[name] != wanted[name]]:
        raise PermissionError(f"it differs from its sandbox in {', '.join(differing)}")


def _confinement(process: str) -> dict[str, object]:
    status = _status(process)
    root = os.stat(f"{process}/root")
    return {
        **{name: status.get(name) for name in _COMPARED},
        **{name: os.readlink(f"{process}/ns/{name}") for name in NAMESPACES},
        "root": (root.st_dev, root.st_ino),
        "limits": _read(f"{process}/limits"),
    }


def _take_capabilities(status: dict[str, str]) -> None:
    """Keep only the capabilities that `status` lists. Entering a user namespace has given this process all."""
    sets = {name: int(value, 16) for name, value in status.items() if name.startswith("Cap")}
    for number in _numbers_in(int(_status("/proc/self")["CapBnd"], 16) & ~sets["CapBnd"]):
        _prctl(_PR_CAPBSET_DROP, number)
    halves = [(sets[name] >> shift) & 0xFFFFFFFF for shift in (0, 32) for name in ("CapEff", "CapPrm", "CapInh")]
    checked(_libc.capset((ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0), (ctypes.c_uint32 * 6)(*halves)))
    for number in _numbers_in(sets["CapAmb"]):
        _prctl(_PR_CAP_AMBIENT, _PR_CAP_AMBIENT_RAISE, number)


def _numbers_in(bits: int) -> list[int]:
    return [number for number in range(bits.bit_length()) if bits >> number & 1]


def _install_filter(rules: bytes) -> None:
    instructions = ctypes.create_string_buffer(rules)
    program = (ctypes.c_void_p * 2)(len(rules) // _BPF_INSTRUCTION_BYTES, ctypes.addressof(instructions))
    _prctl(_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, ctypes.addressof(program))


def _prctl(option: int, first: int, second: int = 0) -> None:
    checked(_libc.prctl(option, first, second, 0, 0))


def _status(process: str) -> dict[str, str]:
    lines = (line.partition(":") for line in os.fsdecode(_read(f"{process}/status")).splitlines())
    return {name: value.strip() for name, _, value in lines}


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.readall()
