"""Signing with the person's own program, outside every sandbox, so that no sandbox needs the signing key or agent."""

import asyncio
import os
import re
import shlex
import tempfile
from pathlib import Path

from msgspec.structs import replace

from stockade.calls.requests import Sign
from stockade.calls.text import lines_of, printable
from stockade.calls.tool import Failure
from stockade.git.job import MAX_SIGNED_BYTES, PASS_AGENT_ADVICE, Config, Signing
from stockade.git.signing import keys
from stockade.guards.facts import Facts
from stockade.guards.git_directories import read_small
from stockade.guards.git_inputs import Setting
from stockade.guards.git_settings import PUBLIC_KEY
from stockade.monitor import host_programs
from stockade_policy.policy import Policy
from stockade_sandbox.links import follow, trusted_program

SIGNING_SECONDS = 60  # for the person to touch a key, or to answer a dialog

_PROGRAMS = {"openpgp": "gpg", "x509": "gpgsm", "ssh": "ssh-keygen"}
_KEY_COMMAND = "gpg.ssh.defaultkeycommand"
_COMMIT_OR_TAG = re.compile(
    rb"""(?: tree\ [0-9a-f]{40,64}\n (?:parent\ [0-9a-f]{40,64}\n)* author\ .*\n committer
           | object\ [0-9a-f]{40,64}\n type\ \w+\n tag\ .+\n tagger )
    \ (?P<identity>[^<>\0\n]*<[^<>\0\n]*>)\ \d+\ [+-]\d{4}\n""",
    re.VERBOSE,
)
_GPG_ADVICE = (
    "The user can check user.signingkey. A key with a passphrase needs a graphical pinentry, "
    "or to be unlocked first, by signing once in a terminal."
)
_SSH_ADVICE = (
    "The user can check user.signingkey. A key with a passphrase, or one of which only the public half is named, "
    f"needs an SSH agent whose socket is outside the write grants: run ssh-add, and {PASS_AGENT_ADVICE}."
)


class Signer:
    def __init__(self, policy: Policy, settings: list[Setting], signing: Signing, facts: Facts) -> None:
        """`settings` are the person's own. A repository may choose the format and the key, but no program."""
        self._policy = policy
        self._settings = settings
        self._signing = signing
        self._facts = facts

    def configured(self, config: Config) -> Config:
        """Return `config` with the settings that make git sign, and with the reason if commits cannot be signed."""
        config = replace(config, settings=(*config.settings, *((key, "true") for key in self._signing.switches)))
        if "commit.gpgsign" in self._signing.switches:
            try:
                self._require_usable()
            except Failure as failure:
                return replace(config, cannot_sign=str(failure))
        return config

    async def answer(self, request: Sign) -> bytes:
        """Return the signature that a worker asks for. The request is untrusted: a filter may control that worker."""
        try:
            async with asyncio.timeout(SIGNING_SECONDS):
                return await self._sign(request.payload)
        except TimeoutError:
            problem = f"the signing program gave no answer in {SIGNING_SECONDS} s. It may be waiting for the user"
        except OSError as error:
            problem = f"the signing program could not be run: {error.strerror}"
        except Failure as failure:
            problem = str(failure)
        message = (
            f"No commit or tag was made, and the branch is as it was. Signing is on, but {problem.removesuffix('.')}."
        )
        if self._signing.ignored:
            message += f"\n{self._signing.ignored} is taken only from the user's global git configuration."
        raise Failure(printable(os.fsencode(message).decode(errors="replace")))

    def _personal_setting(self, *names: str) -> str:
        """Return the last of the person's settings with one of these keys. Raises if it leads into a write grant."""
        setting = next((each for each in reversed(self._settings) if each.key in names), None)
        if setting and setting.in_write_grant:
            raise Failure(f"{setting.key} leads into a write grant. The user can move that program out of it")
        return setting.value if setting else ""

    def _find_program(self, name: str) -> str:
        name = os.path.expanduser(name)
        if "/" in name and (not os.path.isabs(name) or follow(name, self._policy.writable).stopped):
            raise Failure(f"the model could write {name}. The user can name a program outside the write grants")
        if found := trusted_program(name, host_programs.search_path(self._policy), self._policy.writable):
            return found
        raise Failure(f"{name} is not installed outside the write grants. The user can install it")

    def _program(self) -> str:
        kind = self._signing.format
        if kind not in _PROGRAMS:
            raise Failure(f"gpg.format is not one of {', '.join(_PROGRAMS)}. The user can correct it")
        names = [f"gpg.{kind}.program"]
        if kind == "openpgp":
            names.append("gpg.program")
        return self._find_program(self._personal_setting(*names) or _PROGRAMS[kind])

    def _require_usable(self) -> None:
        self._program()
        signing = self._signing
        if signing.format != "ssh":
            keys.require_unreadable_gnupg_keys(self._policy, self._facts)
        elif not (signing.key or self._personal_setting(_KEY_COMMAND)):
            raise Failure("user.signingkey is not set. The user can set it to their SSH key")
        elif keys.is_ssh_key_unwritable(self._policy, signing.key):
            keys.require_unreadable_ssh_key(self._policy, self._facts, signing.key)
        elif signing.key and not signing.public_key:
            raise Failure(f"the key {signing.key} lies in a write grant. {keys.MOVE_OR_HIDE_ADVICE}")

    async def _sign(self, payload: bytes) -> bytes:
        if len(payload) > MAX_SIGNED_BYTES:
            raise Failure(f"this is over {MAX_SIGNED_BYTES >> 10} kB. Shorten the message")
        if not (found := _COMMIT_OR_TAG.match(payload)):
            raise Failure("only a commit or a tag is signed")
        self._require_usable()
        env = host_programs.environment(self._policy)
        env.pop("GPG_TTY", None)  # that terminal belongs to the client, so nobody could answer a prompt there
        if self._signing.format == "ssh":
            return await self._sign_with_ssh(payload, env)
        return await self._sign_with_gpg(payload, self._signing.key or os.fsdecode(found["identity"]), env)

    async def _sign_with_gpg(self, payload: bytes, key: str, env: dict[str, str]) -> bytes:
        if "GNUPGHOME" in os.environ:
            env["GNUPGHOME"] = keys.gnupg_home(self._policy)
        argv = [self._program(), "--status-fd=2", "-bsau", key]
        code, signature, stderr = await host_programs.run(argv, env, os.fsdecode(payload))
        if code or "[GNUPG:] SIG_CREATED " not in stderr:
            raise _failed(argv[0], stderr, _GPG_ADVICE)
        return os.fsencode(signature)

    async def _sign_with_ssh(self, payload: bytes, env: dict[str, str]) -> bytes:
        """Sign with an SSH key. As in git, files are used, since replacements for ssh-keygen expect them."""
        signing = self._signing
        os.makedirs(self._policy.state_folder, 0o700, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="signing-", dir=self._policy.state_folder) as folder:
            if keys.is_ssh_key_unwritable(self._policy, signing.key):
                key_options = ["-f", signing.key]
            else:
                Path(folder, "key").write_text(f"{signing.public_key or await self._default_key(env)}\n")
                key_options = ["-f", f"{folder}/key", "-U"]
            Path(folder, "payload").write_bytes(payload)
            argv = [self._program(), "-Y", "sign", "-n", "git", *key_options, f"{folder}/payload"]
            code, _, stderr = await host_programs.run(argv, env)
            signature = read_small(f"{folder}/payload.sig")
        if code or not signature:
            raise _failed(argv[0], stderr, _SSH_ADVICE)
        return signature

    async def _default_key(self, env: dict[str, str]) -> str:
        try:
            name, *arguments = shlex.split(self._personal_setting(_KEY_COMMAND))
        except ValueError:
            raise Failure("gpg.ssh.defaultKeyCommand cannot be read. The user can correct it") from None
        _, out, stderr = await host_programs.run([self._find_program(name), *arguments], env)
        if not (found := PUBLIC_KEY.match(out)):
            raise _failed("gpg.ssh.defaultKeyCommand", stderr, _SSH_ADVICE)
        return found[1]


def _failed(program: str, stderr: str, advice: str) -> Failure:
    message = "\n".join(line for line in stderr.splitlines() if not line.startswith("[GNUPG:]"))
    return Failure(lines_of(f"{os.path.basename(program)} failed:", message.strip()[-1000:], advice))
