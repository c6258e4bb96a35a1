"""The system calls that no sandbox may make."""

import errno
import socket
import termios
from functools import cache
from typing import Any

from stockade_sandbox.descriptors import memory_file

_REFUSED = (
    # other processes, and secrets that the kernel holds
    "ptrace", "process_vm_readv", "process_vm_writev", "pidfd_getfd", "keyctl", "add_key", "request_key",
    # ways to rearrange or leave the mounts
    "mount", "umount2", "pivot_root", "chroot", "setns", "unshare", "open_tree", "move_mount",
    "fsopen", "fsconfig", "fsmount", "fspick", "mount_setattr", "open_by_handle_at",
    # large parts of the kernel that no tool needs; io_uring would also bypass this filter
    "io_uring_setup", "io_uring_enter", "io_uring_register", "bpf", "perf_event_open", "userfaultfd",
    "init_module", "finit_module", "delete_module", "kexec_load", "kexec_file_load", "syslog",
)  # fmt: skip
_CLONE_NEWUSER = 0x10000000
_NOTIFY = 0x7FC00000
_SOCK_TYPE_MASK = 0xF  # the other bits are flags, such as SOCK_CLOEXEC
_LOW_32 = 0xFFFFFFFF  # the kernel ignores the high bits of an int, so a comparison must too


@cache
def program(unix_sockets: bool = False) -> bytes:
    """Return the compiled filter. A system call of a foreign architecture kills the caller."""
    import pyseccomp as seccomp  # it needs libseccomp, whose absence must become a refusal

    rules = seccomp.SyscallFilter(seccomp.ALLOW)
    refuse = seccomp.ERRNO(errno.EPERM)
    for name in _REFUSED:
        rules.add_rule(refuse, name)
    rules.add_rule(refuse, "clone", seccomp.Arg(0, seccomp.MASKED_EQ, _CLONE_NEWUSER, _CLONE_NEWUSER))
    # A filter cannot read clone3's flags. ENOSYS makes libc use clone.
    rules.add_rule(seccomp.ERRNO(errno.ENOSYS), "clone3")
    for request in (termios.TIOCSTI, termios.TIOCLINUX):
        rules.add_rule(refuse, "ioctl", seccomp.Arg(1, seccomp.MASKED_EQ, _LOW_32, request))

    # The network namespace confines these families. It does not confine Unix or VM sockets.
    families = {socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK}
    if unix_sockets:
        families.add(socket.AF_UNIX)
    rules.add_rule(refuse, "socket", seccomp.Arg(0, seccomp.GT, max(families)))
    for family in set(range(max(families))) - families:
        rules.add_rule(refuse, "socket", seccomp.Arg(0, seccomp.EQ, family))
    if not unix_sockets:
        # One end of a datagram pair can still send to any named socket.
        for kind in (socket.SOCK_DGRAM, socket.SOCK_RAW):
            rules.add_rule(refuse, "socketpair", seccomp.Arg(1, seccomp.MASKED_EQ, _SOCK_TYPE_MASK, kind))

    return _compiled(rules)


@cache
def renames() -> tuple[bytes, dict[int, str]]:
    """A filter that tells a listener of each rename, and the names of those system calls by their numbers."""
    import pyseccomp as seccomp

    numbers = {seccomp.resolve_syscall(seccomp.Arch.NATIVE, name): name for name in ("rename", "renameat", "renameat2")}
    calls = {number: name for number, name in numbers.items() if number >= 0}  # not every processor has all three
    rules = seccomp.SyscallFilter(seccomp.ALLOW)
    for number in calls:
        rules.add_rule(_NOTIFY, number)
    return _compiled(rules), calls


def _compiled(rules: Any) -> bytes:
    with open(memory_file(), "w+b") as file:
        rules.export_bpf(file)
        file.seek(0)
        return file.read()
