"""`stockade doctor --fix`: installs the AppArmor profile that lets bubblewrap make namespaces."""

import os
import re
import shlex
import subprocess
from pathlib import Path

import click

from stockade.cli.common import UserError, say
from stockade_policy.policy import Policy
from stockade_sandbox import apparmor
from stockade_sandbox.links import trusted_program

ADMIN_PATH = ("/usr/sbin", "/usr/bin", "/sbin", "/bin")


def offer_profile(policy: Policy) -> bool:
    """For a sandbox that has failed to start. Whether the profile was installed."""
    bwrap = trusted_program("bwrap", os.get_exec_path(), policy.writable)
    if not bwrap or not apparmor.is_restricting():
        say("        `--fix` mends only AppArmor's restriction, which is not the cause here.")
        return False
    _require_installed_by_root(Path(bwrap).resolve())
    profile = apparmor.profile_for(bwrap)
    commands = [_as_root("tee", str(apparmor.PROFILE)), _as_root("apparmor_parser", "-r", str(apparmor.PROFILE))]
    say(f"\nThis rule goes into {apparmor.PROFILE}:\n\n{profile}")
    say("The restriction stays on, but every user of this machine can then get a user namespace through bubblewrap.")
    say("It is installed with:\n" + "".join(f"  {shlex.join(argv)}\n" for argv in commands))
    if not click.confirm("Install it?"):
        return False
    for argv in commands:
        if subprocess.run(argv, input=profile, text=True, stdout=subprocess.DEVNULL).returncode:
            raise UserError(f"`{shlex.join(argv)}` failed, so the rule is not in force.")
    return True


def _require_installed_by_root(bwrap: Path) -> None:
    """The rule goes by the path, so whoever can replace that file gets the right."""
    is_roots = all(each.stat().st_uid == 0 and not each.stat().st_mode & 0o022 for each in (bwrap, *bwrap.parents))
    if not is_roots or not re.fullmatch(r"[\w/.+-]+", str(bwrap), re.ASCII):
        raise UserError(f"{bwrap} is not the system's bubblewrap. Install that, and put it first on the PATH.")


def _as_root(name: str, *arguments: str) -> list[str]:
    names = [name] if os.geteuid() == 0 else ["sudo", name]
    return [*map(_system_program, names), *arguments]


def _system_program(name: str) -> str:
    if program := trusted_program(name, ADMIN_PATH, ()):
        return program
    raise UserError(f"{name} is not installed. Install it, or have root run `stockade doctor --fix`.")
