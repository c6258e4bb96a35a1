"""Questions to the person's own git and ssh, outside a sandbox. Neither reads or runs anything in a write grant."""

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


class Person:
    def __init__(self, policy: Policy, settings: list[Setting], repository: Settings = ()) -> None:
        """`settings` are those of their git configuration that hold in one repository."""
        self.policy = policy
        self.settings = [(setting.key, setting.value) for setting in settings if not setting.in_write_grant]
        self._left_out = [s.key for s in settings if s.in_write_grant and s.key.startswith(("credential.", "include."))]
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

    async def ask_git(self, *words: str, stdin: str = "") -> tuple[int, str]:
        """Git reads no file: it gets the settings that have been judged."""
        env = host_programs.environment(self.policy)
        env |= {"GIT_CONFIG_NOSYSTEM": "1", "GIT_CONFIG_GLOBAL": os.devnull, "GIT_CEILING_DIRECTORIES": "/"}
        env |= git_config.as_environment(self.settings)
        code, out, _ = await host_programs.ask([host_programs.program("git", self.policy.writable), *words], env, stdin)
        return code, out

    async def credential(self, url: str, user: str) -> tuple[str, str]:
        """The name and the password that the person's helpers give."""
        question = f"url={url}\n"
        if user:
            question += f"username={user}\n"
        code, out = await self.ask_git("credential", "fill", stdin=question + "\n")
        if code:
            return user, ""
        answer = {key: value for key, _, value in (line.partition("=") for line in out.split("\n"))}
        return answer.get("username", ""), answer.get("password", "")

    async def http_settings(self, url: str) -> Settings:
        async def run(*words: str) -> str:
            _, out = await self.ask_git(*words)
            return out

        return await git_config.read_for_url(run, "http", url)

    async def ask_ssh(self, location: Location, *, is_jump: bool = False) -> dict[str, list[str]]:
        """What `ssh -G` says about a host."""
        own = os.environ.get("GIT_SSH_COMMAND") or git_config.get(self.settings, "core.sshcommand")
        try:
            options = [os.path.expanduser(word) for word in shlex.split(own)[1:]]
        except ValueError as error:
            raise Failure(f"The user's own SSH command for git cannot be read: {error}.") from None
        if is_jump:  # ssh passes on nothing else to a jump host
            named = ssh_config.file_named(options)
            options = ["-F", named] if named else []
        if location.port:
            options += ["-p", str(location.port)]
        if location.user:
            options += ["-l", location.user]
        with ExitStack() as stack:
            options += self._ssh_file(options, stack)  # of two files, ssh takes the later
            argv = [host_programs.program("ssh", self.policy.writable), *options, "-G", "--", location.host]
            code, out, errors = await host_programs.ask(argv, host_programs.environment(self.policy))
        if code:
            raise Failure(f"ssh cannot read its configuration: {errors.strip()[-500:]}")
        return _ssh_answers(out)

    def _ssh_file(self, options: list[str], stack: ExitStack) -> list[str]:
        usual = join(self.policy.files.home, ".ssh/config")
        named = ssh_config.file_named(options)
        reader = ssh_config.SshReader(Finder(self.policy.files, "", self.policy))
        for path in [named] if named else [usual, ssh_config.SYSTEM]:
            if path != "none":
                reader.read(os.path.join("/", path))
        if reader.left_out:
            self._left_out += reader.left_out
            fd = memory_file(os.fsencode("\n".join(reader.lines) + "\n"))
            stack.callback(os.close, fd)
            return ["-F", f"/proc/{os.getpid()}/fd/{fd}"]
        # ssh finds the home directory in the password file. Git, and the rest of Stockade, go by HOME.
        if not named and os.path.expanduser("~") != _listed_home():
            return ["-F", usual if os.path.exists(usual) else "none"]
        return []


def _listed_home() -> str:
    return pwd.getpwuid(os.getuid()).pw_dir


def _ssh_answers(out: str) -> dict[str, list[str]]:
    listed = _listed_home()
    answers: dict[str, list[str]] = {}
    for line in out.splitlines():
        key, _, value = line.partition(" ")
        for word in value.split() if key.endswith("knownhostsfile") else [value]:
            if within(word, join(listed, ".ssh")):
                word = "~" + word.removeprefix(listed)
            answers.setdefault(key, []).append(os.path.expanduser(word))
    return answers
