"""What a Python worker needs from the host, and how to start one."""

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from importlib.util import find_spec

from stockade_sandbox.diagnose import Upgraded
from stockade_sandbox.links import trace

_OWN_PACKAGES = ("stockade", "stockade_policy", "stockade_sandbox")
_LIBRARIES = ("msgspec", "pathspec", "psycopg", "pydantic_monty", "re2", "wcmatch")
# Imports make many objects and free few, so collecting during them would only cost time: a fifth of a worker's start.
_BOOT = (
    "import gc, sys; sys.path += sys.argv[2:]; gc.disable(); module = __import__(sys.argv[1], fromlist=['main']); "
    "gc.freeze(); gc.enable(); module.main()"
)
_BOOT_EXEC_SHIM = "import sys; sys.path.append(sys.argv.pop(1)); import stockade_sandbox.exec_shim as s; s.main()"
_EXEC_SHIM_ROOT = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))


@cache
def _import_roots() -> tuple[str, ...]:
    """Return the folders that our packages and libraries were found in.

    `sys.path` may also hold the untrusted working directory.
    """
    specs = (find_spec(name) for name in (*_OWN_PACKAGES, *_LIBRARIES))
    origins = (spec.origin for spec in specs if spec and spec.origin)
    return tuple(dict.fromkeys(os.path.dirname(os.path.dirname(origin)) for origin in origins))


@cache
def installation() -> tuple[tuple[str, ...], tuple[tuple[str, str], ...]]:
    """The real paths of the interpreter and our code, and the links that lead to them."""
    return _interpreter_with(_import_roots())


@cache
def exec_shim_paths() -> tuple[str, ...]:
    """The real paths that the exec shim needs. They are among those of `installation`."""
    return _interpreter_with([_EXEC_SHIM_ROOT])[0]


def _interpreter_with(roots: Iterable[str]) -> tuple[tuple[str, ...], tuple[tuple[str, str], ...]]:
    # Not a whole prefix: that can be ~/.local, or a project that is its own virtual environment.
    parts = ("bin", "lib", "lib64", "pyvenv.cfg")
    paths = [os.path.join(prefix, part) for prefix in (sys.prefix, sys.base_prefix) for part in parts]
    return trace(path for path in (*paths, *roots, sys.executable) if os.path.exists(path))


def _stamp() -> tuple[int, int] | None:
    """Return this file's inode and time. An installer rewrites every file, so one file shows an upgrade."""
    with suppress(OSError):
        status = os.stat(__file__)
        return status.st_ino, status.st_mtime_ns
    return None


_STAMP_AT_IMPORT = _stamp()


def is_upgraded() -> bool:
    return _stamp() != _STAMP_AT_IMPORT


def require_same_installation() -> None:
    if is_upgraded():
        raise Upgraded


class _UpgradeCheck:
    """An import finder that raises after an upgrade.

    Otherwise it finds nothing, and leaves the module to the usual finders.
    """

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if name.partition(".")[0] in _OWN_PACKAGES:
            require_same_installation()


def refuse_imports_after_upgrade() -> None:
    """Make imports of our own modules fail once Stockade has been upgraded.

    A changed policy can turn on a server that is not loaded yet, which would be of another version than the rest.
    """
    if _UpgradeCheck not in sys.meta_path:
        sys.meta_path.insert(0, _UpgradeCheck)


def account(home: str) -> dict[str, bytes]:
    """Return an /etc/passwd and /etc/group for programs that look up their own user, as ssh does.

    They name nobody else.
    """
    uid, gid = os.getuid(), os.getgid()
    return {
        "/etc/passwd": os.fsencode(f"stockade:x:{uid}:{gid}::{home}:/bin/sh\n"),
        "/etc/group": f"stockade:x:{gid}:\n".encode(),
    }


def python_command(module: str) -> list[str]:
    """Run `module.main()` isolated from the environment, the working directory and `.pth` files."""
    return [sys.executable, "-I", "-S", "-B", "-X", "utf8", "-c", _BOOT, module, *_import_roots()]


def exec_shim_command() -> list[str]:
    """Return the command that runs the exec shim.

    The shim is imported, not run as a script, so its bytecode is reused.
    """
    return [sys.executable, "-I", "-S", "-B", "-c", _BOOT_EXEC_SHIM, _EXEC_SHIM_ROOT]
