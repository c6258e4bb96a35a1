"""Run a `stockade` command under ptrace, and stop after each system call that can change a file.

It follows every thread and process, into the sandboxes too. It waits for any child, so it needs a process of its own.
"""

import ctypes
import functools
import gc
import importlib
import os
import runpy
import signal
import struct
import sys
import traceback
from contextlib import suppress
from typing import NamedTuple

import pyseccomp as seccomp

import forkserver

# Calls that write to a descriptor, and which argument that is.
WRITES = {
    **dict.fromkeys(("write", "writev", "pwrite64", "pwritev", "pwritev2", "sendfile", "ftruncate", "fallocate"), 0),
    **dict.fromkeys(("copy_file_range", "splice"), 2),
    "ioctl": 0,
}
SYNCS = ("fsync", "fdatasync", "syncfs", "sync")
OTHERS = (
    *("open", "openat", "openat2", "creat", "truncate", "mknod", "mknodat", "mkdir", "mkdirat", "mount"),
    *("rename", "renameat", "renameat2", "link", "linkat", "symlink", "symlinkat", "unlink", "unlinkat", "rmdir"),
    *("chmod", "fchmod", "fchmodat", "chown", "fchown", "lchown", "fchownat", "utime", "utimes", "utimensat"),
    *("setxattr", "lsetxattr", "fsetxattr", "removexattr", "lremovexattr", "fremovexattr"),
)
NAMES = (*WRITES, *SYNCS, *OTHERS, "waitid")  # see `_events` for the last

FICLONE = 0x40049409
AT_FDCWD = -100
AT_REMOVEDIR = 0x200
PTRACE_TRACEME, PTRACE_CONT, PTRACE_SYSCALL, PTRACE_SETOPTIONS, PTRACE_GET_SYSCALL_INFO = 0, 7, 24, 0x4200, 0x420E
# TRACESYSGOOD, TRACEFORK, TRACEVFORK, TRACECLONE, TRACEEXEC, TRACESECCOMP and EXITKILL
OPTIONS = 0x1 | 0x2 | 0x4 | 0x8 | 0x10 | 0x80 | 0x100000
EVENT_SECCOMP = 7
SYSCALL_STOP = signal.SIGTRAP | 0x80
WAIT_ALL = 0x40000000

_libc = ctypes.CDLL(None, use_errno=True)
_libc.ptrace.argtypes = [ctypes.c_long, ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p]


class Call(NamedTuple):
    thread: int
    name: str
    arguments: tuple[int, ...]

    def memory(self, argument, size):
        with open(f"/proc/{self.thread}/mem", "rb", buffering=0) as memory:
            return os.pread(memory.fileno(), size, self.arguments[argument])

    @property
    def descriptor(self):
        """A path to what it writes or syncs."""
        return f"/proc/{self.thread}/fd/{self.arguments[WRITES.get(self.name, 0)]}"

    @property
    def writes_through(self):
        """Whether it is a write that returns only when the data is on the disk."""
        if self.name == "pwritev2" and self.arguments[5] & (os.RWF_DSYNC | os.RWF_SYNC):
            return True
        with open(self.descriptor.replace("/fd/", "/fdinfo/")) as info:
            return "write" in self.name and bool(int(info.read().split()[3], 8) & os.O_DSYNC)

    @property
    def removed_path(self):
        """A path to what it would unlink or replace, or None."""
        if self.name in ("unlink", "rmdir", "rename"):
            folder, argument = AT_FDCWD, int(self.name == "rename")
        elif self.name == "unlinkat":
            folder, argument = self.arguments[0], 1
        elif self.name == "renameat" or (self.name == "renameat2" and not self.arguments[4]):
            folder, argument = self.arguments[2], 3
        else:
            return None
        path = os.fsdecode(self.memory(argument, 4096).partition(b"\0")[0])
        folder = ctypes.c_int(folder).value
        start = "root" if path.startswith("/") else "cwd" if folder == AT_FDCWD else f"fd/{folder}"
        return f"/proc/{self.thread}/{start}/{path}"

    @property
    def removes_folder(self):
        return self.name == "rmdir" or (self.name == "unlinkat" and bool(self.arguments[2] & AT_REMOVEDIR))

    @property
    def only_opens(self):
        """The filter cannot read the flags of openat2."""
        return self.name == "openat2" and not int.from_bytes(self.memory(2, 8), sys.byteorder) & (
            os.O_CREAT | os.O_TRUNC
        )


@functools.cache
def _filter():
    rules = seccomp.SyscallFilter(seccomp.ALLOW)
    for number, name in enumerate(NAMES):
        action = seccomp.TRACE(number)
        if name in ("open", "openat"):
            for flag in (os.O_CREAT, os.O_TRUNC):
                rules.add_rule(action, name, seccomp.Arg(1 if name == "open" else 2, seccomp.MASKED_EQ, flag, flag))
        elif name == "ioctl":
            rules.add_rule(action, name, seccomp.Arg(1, seccomp.EQ, FICLONE))
        else:
            rules.add_rule(action, name)
    return rules


def preload():
    """Each command is a fork of this process, which spares it the imports."""
    for name in forkserver.MODULES:
        importlib.import_module(name)
    gc.freeze()


def _become(words, env, streams):
    try:
        for number, descriptor in enumerate(streams):
            os.dup2(descriptor, number)
        os.closerange(3, os.sysconf("SC_OPEN_MAX"))
        forkserver.replace_streams([os.dup(number) for number in range(3)])
        os.environ.clear()
        os.environ.update(env)
        assert _libc.ptrace(PTRACE_TRACEME, 0, None, None) == 0, "ptrace is not allowed here"
        signal.raise_signal(signal.SIGSTOP)
        _filter().load()
        sys.argv = ["stockade", *words]
        runpy.run_module("stockade", run_name="__main__", alter_sys=True)
    except SystemExit as ended:
        forkserver.leave(ended.code or 0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(70)


class Traced:
    def __init__(self, words, env, streams):
        _filter()
        self.exit_code = None
        self._pid = os.fork()
        if not self._pid:
            _become(words, env, streams)
        assert os.WIFSTOPPED(os.waitpid(self._pid, 0)[1]), "the command could not be traced"
        _libc.ptrace(PTRACE_SETOPTIONS, self._pid, None, OPTIONS)
        self._threads = {self._pid}

    def _events(self):
        """All that are pending are collected before any thread goes on.

        A parent cannot wait for a child until its tracer has. So a thread that is about to call waitid stops here too.
        """
        while True:
            events = [os.waitpid(-1, WAIT_ALL)]
            with suppress(ChildProcessError):
                while (event := os.waitpid(-1, WAIT_ALL | os.WNOHANG))[0]:
                    events.append(event)
            self._threads |= {thread for thread, _ in events}
            self._threads -= {thread for thread, status in events if not os.WIFSTOPPED(status)}
            yield from events

    def calls(self, before):
        """Gives each call that has returned, while its thread waits. `before` sees it first."""
        under_way = {}
        _libc.ptrace(PTRACE_CONT, self._pid, None, None)
        for thread, status in self._events():
            if not os.WIFSTOPPED(status):
                if thread == self._pid:
                    self.exit_code = os.waitstatus_to_exitcode(status)
                    return
                continue
            resume, passed_on = PTRACE_CONT, 0
            if status >> 16 == EVENT_SECCOMP:
                with suppress(FileNotFoundError, ProcessLookupError):  # another thread has ended the process
                    call = _call_of(thread)
                    if call.name != "waitid" and not call.only_opens:
                        before(call)
                        under_way[thread] = call
                        resume = PTRACE_SYSCALL
            elif os.WSTOPSIG(status) == SYSCALL_STOP:
                yield under_way.pop(thread)
            elif os.WSTOPSIG(status) not in (signal.SIGTRAP, signal.SIGSTOP):  # those are ptrace's own
                passed_on = os.WSTOPSIG(status)
            _libc.ptrace(resume, thread, None, passed_on)

    def kill(self):
        """Everything at once: no thread gets past another call that could change a file."""
        for thread in self._threads:
            with suppress(ProcessLookupError):
                os.kill(thread, signal.SIGKILL)
        with suppress(ChildProcessError):
            while True:
                thread, status = os.waitpid(-1, WAIT_ALL)
                if os.WIFSTOPPED(status):  # it was only just started
                    os.kill(thread, signal.SIGKILL)


def _call_of(thread):
    info = ctypes.create_string_buffer(88)
    if _libc.ptrace(PTRACE_GET_SYSCALL_INFO, thread, len(info), info) < 0:
        raise OSError(ctypes.get_errno(), "ptrace")
    *arguments, number = struct.unpack_from("6QI", info, 32)
    return Call(thread, NAMES[number], tuple(arguments))
