"""Why a sandbox did not start, and the fix for this distribution."""

import platform
from contextlib import suppress
from pathlib import Path

from stockade_sandbox import apparmor

_INSTALL_COMMANDS = {
    "debian": "sudo apt-get install bubblewrap libseccomp2 util-linux",
    "fedora": "sudo dnf install bubblewrap libseccomp util-linux",
    "arch": "sudo pacman -S bubblewrap libseccomp util-linux",
    "suse": "sudo zypper install bubblewrap libseccomp2 util-linux",
    "alpine": "sudo apk add bubblewrap libseccomp util-linux-misc",
}
_SIGNS_OF_NO_NAMESPACE = ("namespace", "uid map", "loopback", "mount proc", "not permitted")
_APPARMOR_FIX = (
    "AppArmor restricts user namespaces here, as on Ubuntu 24.04. "
    "Run `stockade doctor --fix`, which shows the rule that bubblewrap needs and asks before it installs it."
)
_CONTAINER_FIX = (
    "In a container, allow user namespaces and a fresh /proc. For Docker: --security-opt seccomp=unconfined "
    "--security-opt apparmor=unconfined --security-opt systempaths=unconfined"
)


class SandboxError(Exception):
    """No sandbox could be made. The message says how to mend that."""


class Upgraded(SandboxError):
    """A new sandbox would run other code than this process does."""

    def __init__(self) -> None:
        super().__init__("Stockade was upgraded or removed while this server ran. Restart the server, or its client.")


class NoLayer(SandboxError):
    """A sandbox could be made, but its overlay could not be mounted."""


def missing(what: str) -> SandboxError:
    """Return the error for a missing program or library, with this distribution's command to install it."""
    family: list[str] = []
    with suppress(OSError):
        release = platform.freedesktop_os_release()
        family = [release["ID"], *release.get("ID_LIKE", "").split()]
    command = next((_INSTALL_COMMANDS[name] for name in family if name in _INSTALL_COMMANDS), None)
    fix = f"Run: {command}" if command else "Install bubblewrap, libseccomp and util-linux."
    return SandboxError(f"{what} is not installed. {fix}")


def explain(stderr: str) -> SandboxError:
    """Turn what a failed sandbox printed into its cause and fix."""

    def sysctl(name: str) -> str:
        with suppress(OSError):
            return Path("/proc/sys", *name.split(".")).read_text().strip()
        return ""

    message = stderr.strip()[-500:] or "it ended without a message"
    if "execvp /usr/bin/prlimit" in message:
        return missing("prlimit")
    if "the overlay's" in message:
        return NoLayer(message)
    if "source path" in message and "Permission denied" in message:
        fix = "In a sandbox, root cannot enter another user's private folder. Run as that user, or open the folder."
    elif not any(word in message for word in _SIGNS_OF_NO_NAMESPACE):
        fix = "Run `stockade doctor` to see the sandbox that was tried."
    elif apparmor.is_restricting():
        fix = _APPARMOR_FIX
    elif sysctl("kernel.unprivileged_userns_clone") == "0":
        fix = "User namespaces are off. Run: sudo sysctl -w kernel.unprivileged_userns_clone=1"
    elif sysctl("user.max_user_namespaces") == "0":
        fix = "User namespaces are off. Run: sudo sysctl -w user.max_user_namespaces=15000"
    else:
        fix = f"The kernel refused a namespace. {_CONTAINER_FIX}"
    return SandboxError(f"the sandbox did not start ({message}). {fix}")
