"""The system calls that no sandbox may make."""

import errno
import fcntl
import os
import signal
import socket
import termios
from functools import cache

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
_EXIT_SIGNAL_MASK = 0xFF
_PR_SET_PDEATHSIG = 1
_SOCK_TYPE_MASK = 0xF  # the other bits are flags, such as SOCK_CLOEXEC
_LOW_32 = 0xFFFFFFFF  # the kernel ignores the high bits of an int, so a comparison must too


@cache
def program(unix_sockets: bool = False, pausable: bool = False) -> bytes:
    """The compiled filter. A system call of a foreign architecture kills the caller."""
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

    if pausable:
        # Each of these could have the kernel send SIGCONT later. Programs fall back from a missing timer to `alarm`.
        for name in ("timer_create", "mq_notify"):
            rules.add_rule(seccomp.ERRNO(errno.ENOSYS), name)
        rules.add_rule(refuse, "fcntl", seccomp.Arg(1, seccomp.MASKED_EQ, _LOW_32, fcntl.F_SETSIG))
        rules.add_rule(refuse, "clone", seccomp.Arg(0, seccomp.MASKED_EQ, _EXIT_SIGNAL_MASK, signal.SIGCONT))
        on_death = seccomp.Arg(0, seccomp.MASKED_EQ, _LOW_32, _PR_SET_PDEATHSIG)
        rules.add_rule(refuse, "prctl", on_death, seccomp.Arg(1, seccomp.MASKED_EQ, _LOW_32, signal.SIGCONT))

    with open(os.memfd_create("seccomp"), "w+b") as file:
        rules.export_bpf(file)
        file.seek(0)
        return file.read()
