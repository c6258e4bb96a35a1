"""The test runs as an ordinary user who keeps a few capabilities. What it starts gets none of them.

It needs them to read closed folders, to mount small disks in a namespace of its own, and to give files away.
"""

import ctypes
import os
import shlex
import sys
from pathlib import Path

from promise.ordinary_user import NOBODY, installation_of, view_with

_STARTED_BY = "HISTORY_TEST_STARTED_BY"
_CAPABILITIES = "-all,+chown,+dac_override,+dac_read_search,+fowner,+sys_admin"
_PR_SET_CHILD_SUBREAPER = 36
_PR_CAP_AMBIENT = 47
_PR_CAP_AMBIENT_CLEAR_ALL = 4
_MS_REMOUNT = 32
_MNT_DETACH = 2

_libc = ctypes.CDLL(None, use_errno=True)


def _check(result):
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def enter_namespace(stockade):
    """Run the same command again in a mount namespace. Root becomes `nobody`."""
    if _STARTED_BY in os.environ:
        _check(_libc.prctl(_PR_CAP_AMBIENT, _PR_CAP_AMBIENT_CLEAR_ALL, 0, 0, 0))
        return
    if os.geteuid() == 0:
        needed = {str(Path(__file__).resolve().parents[2]), *installation_of(sys.executable)}
        if (python := Path(stockade[0]).parent / "python").exists():
            needed |= installation_of(python)
        prefix = [*view_with(needed), "--chdir", "/", "setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}"]
        prefix += ["--clear-groups", f"--inh-caps={_CAPABILITIES}", f"--ambient-caps={_CAPABILITIES}"]
    else:
        prefix = ["unshare", "--map-current-user", "--mount", "--keep-caps"]
    argv = [*prefix, sys.executable, os.path.abspath(sys.argv[0]), *sys.argv[1:], "--stockade", shlex.join(stockade)]
    os.execvpe(argv[0], argv, {"PATH": os.environ["PATH"], "LANG": "C.UTF-8", _STARTED_BY: str(os.geteuid())})


def has_other_users():
    """A user namespace that an ordinary user has made knows nobody else."""
    return os.environ[_STARTED_BY] == "0"


def adopt_orphans():
    _check(_libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0))


def take_ownership(top):
    """Of the folders at and below it, so that a program without capabilities can remove them."""
    for _, _, _, folder in os.fwalk(top):
        os.chown(folder, os.getuid(), os.getgid())


def mount_disk(path, size):
    _check(_libc.mount(b"small", bytes(path), b"tmpfs", 0, f"size={size},mode=755".encode()))


def resize_disk(path, size):
    _check(_libc.mount(None, bytes(path), None, _MS_REMOUNT, f"size={size}".encode()))


def unmount_disk(path):
    _check(_libc.umount2(bytes(path), _MNT_DETACH))
