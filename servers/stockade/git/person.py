"""Running the person's own git and ssh outside a sandbox, to learn their settings and logins.

Neither program reads or runs anything in a write grant.
"""

import os
import pwd
import re
import shlex
from contextlib import ExitStack

from stockade.calls.tool import Failure
from stockade.guards import git_config, ssh_config
from stockade.guards.finder import Finder
from stockade.guards.git_config import Settings
from stockade.guards.git_inputs import Setting
from stockade.monitor import host_programs
from stockade_policy.paths import join, within
from stockade_policy.policy import Policy
from stockade_policy.remotes import Location
from stockade_sandbox.descriptors import memory_file

_HELPER = re.compile(r"credential\.(.+\.)?helper")
_CHOOSES_A_LOGIN = re.compile(r"credential\.(.+\.)?(username|usehttppath)")


class PersonalConfig:
    """The person's own git and ssh configuration, without the parts that the model could have written."""

    def __init__(self, policy: Policy, settings: list[Setting], repository: Settings = ()) -> None:
        """`settings` are the person's git settings that apply to one repository. `repository` has that one's own."""
        self.policy = policy
        self.settings = [(setting.key, setting.value) for setting in settings if not setting.in_write_grant]
        self._left_out = [
            setting.key
            for setting in settings
            if setting.in_write_grant and setting.key.startswith(("credential.", "include."))
        ]
        self._skipped_helper = False
        own_helpers = {value for key, value in self.settings if _HELPER.fullmatch(key)}
        # A repository may choose among the person's logins and helpers, but name no program of its own.
        for key, value in repository:
            if _HELPER.fullmatch(key) and value and value not in own_helpers:
                self._skipped_helper = True
            elif _HELPER.fullmatch(key) or _CHOOSES_A_LOGIN.fullmatch(key):
                self.settings.append((key, value))

    @property
    def notice(self) -> str:
        lines = []
        if names := ", ".join(dict.fromkeys(self._left_out)):
            lines.append(
                f"Part of the user's git or ssh configuration leads into a write grant, and was not used: {names}."
            )
        if self._skipped_helper:
            lines.append("The repository's own credential helper was not run. The user can name it under an includeIf.")
        return "\n".join(lines)

    async def run_git(self, *words: str, stdin: str = "") -> tuple[int, str]:
        """Run git and return its exit status and output. It reads no configuration file, only the checked settings."""
        env = host_programs.environment(self.policy)
        env |= {"GIT_CONFIG_NOSYSTEM": "1", "GIT_CONFIG_GLOBAL": os.devnull, "GIT_CEILING_DIRECTORIES": "/"}
        env |= git_config.as_environment(self.settings)
        code, out, _ = await host_programs.run(
            [host_programs.system_program("git", self.policy.writable), *words], env, stdin
        )
        return code, out

    async def credential(self, url: str, user: str) -> tuple[str, str]:
        """Return the user name and password that the person's credential helpers give for a URL."""
        request = f"url={url}\n"
        if user:
            request += f"username={user}\n"
        code, out = await self.run_git("credential", "fill", stdin=request + "\n")
        if code:
            return user, ""
        fields = {key: value for key, _, value in (line.partition("=") for line in out.split("\n"))}
        return fields.get("username", ""), fields.get("password", "")

    async def http_settings(self, url: str) -> Settings:
        async def run(*words: str) -> str:
            _, out = await self.run_git(*words)
            return out

        return await git_config.read_for_url(run, "http", url)

    async def ssh_options(self, location: Location, *, is_jump: bool = False) -> dict[str, list[str]]:
        """Return the options that ssh would use for a host, as `ssh -G` prints them."""
        ssh_command = os.environ.get("GIT_SSH_COMMAND") or git_config.get(self.settings, "core.sshcommand")
        try:
            options = [os.path.expanduser(word) for word in shlex.split(ssh_command)[1:]]
        except ValueError as error:
            raise Failure(f"The user's own SSH command for git cannot be read: {error}.") from None
        if is_jump:  # ssh passes no other option on to a jump host
            config_file = ssh_config.file_named(options)
            options = ["-F", config_file] if config_file else []
        if location.port:
            options += ["-p", str(location.port)]
        if location.user:
            options += ["-l", location.user]
        with ExitStack() as stack:
            options += self._config_file_option(options, stack)  # if `-F` is given twice, ssh uses the last
            argv = [host_programs.system_program("ssh", self.policy.writable), *options, "-G", "--", location.host]
            code, out, errors = await host_programs.run(argv, host_programs.environment(self.policy))
        if code:
            raise Failure(f"ssh cannot read its configuration: {errors.strip()[-500:]}")
        return _parse_ssh_options(out)

    def _config_file_option(self, options: list[str], stack: ExitStack) -> list[str]:
        """Return the `-F` option that ssh needs, if any.

        If part of the configuration leads into a write grant, ssh gets a copy without that part. Otherwise the model
        could have it run a command, as with `Match exec`.
        """
        usual = join(self.policy.files.home, ".ssh/config")
        named = ssh_config.file_named(options)
        reader = ssh_config.SshReader(Finder(self.policy.files, "", self.policy))
        paths = [named] if named else [usual, ssh_config.SYSTEM]
        for path in paths:
            if path != "none":
                reader.read(os.path.join("/", path))
        if reader.left_out:
            self._left_out += reader.left_out
            fd = memory_file(os.fsencode("\n".join(reader.lines) + "\n"))
            stack.callback(os.close, fd)
            return ["-F", f"/proc/{os.getpid()}/fd/{fd}"]
        # ssh finds the home directory in the password file. Git, and the rest of Stockade, go by HOME.
        if not named and os.path.expanduser("~") != _passwd_home():
            return ["-F", usual if os.path.exists(usual) else "none"]
        return []


def _passwd_home() -> str:
    return pwd.getpwuid(os.getuid()).pw_dir


def _parse_ssh_options(output: str) -> dict[str, list[str]]:
    """Parse the output of `ssh -G`. Paths in the password file's `~/.ssh` are moved to the one under HOME."""
    passwd_home = _passwd_home()
    options: dict[str, list[str]] = {}
    for line in output.splitlines():
        key, _, value = line.partition(" ")
        words = value.split() if key.endswith("knownhostsfile") else [value]
        for word in words:
            if within(word, join(passwd_home, ".ssh")):
                word = "~" + word.removeprefix(passwd_home)
            options.setdefault(key, []).append(os.path.expanduser(word))
    return options
