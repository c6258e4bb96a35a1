"""Ubuntu 24.04 lets a program make user namespaces only if an AppArmor profile says so."""

import os
from contextlib import suppress
from pathlib import Path

SETTING = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")
PROFILE = Path("/etc/apparmor.d/stockade-bwrap")


def is_restricting() -> bool:
    with suppress(OSError):
        return SETTING.read_text().strip() == "1"
    return False


def profile_for(bwrap: str) -> str:
    """Return a profile that lets bubblewrap and its children make user namespaces. It confines nothing."""
    return (
        "abi <abi/4.0>,\n"
        "include <tunables/global>\n"
        f"profile stockade-bwrap {os.path.realpath(bwrap)} flags=(unconfined) {{\n"
        "  userns,\n"
        "}\n"
    )
