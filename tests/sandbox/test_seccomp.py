"""Each rule of the system call filter, from this file's own lists.

Many of these calls give EPERM anyway without capabilities. So the probe first installs a backstop: a filter that
answers each of them with EDOM. The newest filter's error wins, so EPERM can only come from ours, and no probed call
ever runs.
"""

import json
import platform
import signal
import socket
import subprocess
import sys
import termios

import pytest

REFUSED = [
    "ptrace", "process_vm_readv", "process_vm_writev", "pidfd_getfd", "keyctl", "add_key", "request_key",
    "mount", "umount2", "pivot_root", "chroot", "setns", "unshare", "open_tree", "move_mount",
    "fsopen", "fsconfig", "fsmount", "fspick", "mount_setattr", "open_by_handle_at",
    "io_uring_setup", "io_uring_enter", "io_uring_register", "bpf", "perf_event_open", "userfaultfd",
    "init_module", "finit_module", "delete_module", "kexec_load", "kexec_file_load", "syslog",
]  # fmt: skip
CLONE_NEWUSER = 0x10000000
HIGH_BIT = 1 << 32  # the kernel ignores it in an int
PASSED = "EDOM"  # our filter let the call through to the backstop

INSTALL = """
import ctypes, errno, json, resource, struct, sys
import pyseccomp
from stockade_sandbox import seccomp

libc = ctypes.CDLL(None, use_errno=True)
PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS, SECCOMP_MODE_FILTER = 22, 38, 2

def syscall(name, *arguments, abi=0):
    number = pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, name) | abi
    padded = [*arguments, 0, 0, 0, 0, 0, 0][:6]
    libc.syscall(*map(ctypes.c_long, [number, *padded]))
    return errno.errorcode.get(ctypes.get_errno())

def install(program):
    code = ctypes.create_string_buffer(program)
    header = ctypes.create_string_buffer(struct.pack("HP", len(program) // 8, ctypes.addressof(code)))
    syscall("prctl", PR_SET_NO_NEW_PRIVS, 1)
    syscall("prctl", PR_SET_SECCOMP, SECCOMP_MODE_FILTER, ctypes.addressof(header))
"""
PROBE = """
unix_sockets, calls = json.load(sys.stdin)
program = seccomp.program(unix_sockets)
backstop = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
for name in {call[0] for call in calls}:
    backstop.add_rule(pyseccomp.ERRNO(errno.EDOM), name)
backstop.load()
without = [syscall(*call) for call in calls]
install(program)
print(json.dumps([without, [syscall(*call) for call in calls]]))
"""
FOREIGN = """
X32 = 0x40000000
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
syscall("getpid", abi=X32)
install(seccomp.program())
print("alive", flush=True)
syscall("getpid", abi=X32)
"""


def expected_answers(unix_sockets):
    """For each call, as its name and first arguments."""
    unix = PASSED if unix_sockets else "EPERM"
    answers = {(name,): "EPERM" for name in REFUSED}

    answers["clone", CLONE_NEWUSER] = "EPERM"
    answers["clone", CLONE_NEWUSER | signal.SIGCHLD] = "EPERM"
    answers["clone", signal.SIGCHLD] = PASSED
    answers["clone3", 0] = "ENOSYS"

    for request in (termios.TIOCSTI, termios.TIOCLINUX):
        answers["ioctl", -1, request] = "EPERM"
        answers["ioctl", -1, request | HIGH_BIT] = "EPERM"
    answers["ioctl", -1, termios.FIONREAD] = PASSED

    for family in range(64):
        answers["socket", family] = "EPERM"
    for family in (socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK):
        answers["socket", family] = PASSED
    answers["socket", socket.AF_UNIX] = unix
    answers["socket", socket.AF_UNIX | HIGH_BIT] = "EPERM"

    for flags in (0, socket.SOCK_CLOEXEC, HIGH_BIT):
        answers["socketpair", socket.AF_UNIX, socket.SOCK_DGRAM | flags] = unix
        answers["socketpair", socket.AF_UNIX, socket.SOCK_RAW | flags] = unix
        answers["socketpair", socket.AF_UNIX, socket.SOCK_STREAM | flags] = PASSED
    return answers


def python(code, stdin=""):
    return subprocess.run([sys.executable, "-I", "-c", INSTALL + code], input=stdin, capture_output=True, text=True)


@pytest.mark.parametrize("unix_sockets", [False, True])
def test_each_rule_refuses_its_call_and_no_other(unix_sockets):
    expected = expected_answers(unix_sockets)
    done = python(PROBE, json.dumps([unix_sockets, list(expected)]))
    assert done.returncode == 0, done.stderr
    without_filter, with_filter = json.loads(done.stdout)
    assert without_filter == [PASSED] * len(expected)
    assert dict(zip(expected, with_filter, strict=True)) == expected


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only here can a call name another ABI by its number")
def test_a_call_of_another_architecture_kills_the_caller():
    done = python(FOREIGN)
    assert (done.stdout, done.returncode) == ("alive\n", -signal.SIGSYS)
