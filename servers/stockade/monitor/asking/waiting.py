"""Questions that a client cannot put to the person. Each waits in a file, where `stockade approve` answers it."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from stockade.calls.text import encodable
from stockade.calls.tool import Denied
from stockade.monitor.asking.scope import scope
from stockade.monitor.asking.wording import PATIENCE_SECONDS, digest
from stockade.monitor.state.shared import SharedState, shared_state
from stockade_policy.decision import Decision, deny
from stockade_policy.loading.load import local_user
from stockade_policy.policy import Policy

FORMAT = 1
KEPT_SECONDS = 3600  # without an answer
MAX_WAITING = 50  # for each user

_NOW = "extract(epoch FROM now())"
_APPROVE = f"UPDATE stockade_waiting SET approved = true, made = {_NOW} WHERE name = %s AND NOT approved"
_REFUSE = "DELETE FROM stockade_waiting WHERE name = %s AND NOT approved"
_ALL = f"SELECT name, made, question FROM stockade_waiting WHERE NOT approved AND made > {_NOW} - {KEPT_SECONDS}"
_TAKE = f"DELETE FROM stockade_waiting WHERE name = %s AND approved AND made > {_NOW} - {PATIENCE_SECONDS}"
_LEAVE = f"""INSERT INTO stockade_waiting VALUES (%s, %s, {_NOW}, false, %s)
    ON CONFLICT (name) DO UPDATE SET made = excluded.made, approved = false"""
_PRUNE = f"""DELETE FROM stockade_waiting WHERE made < {_NOW} - {KEPT_SECONDS} OR name IN (
    SELECT name FROM stockade_waiting WHERE "user" = %s AND NOT approved ORDER BY made DESC OFFSET {MAX_WAITING})"""


class Question(msgspec.Struct, frozen=True):
    version: int
    user: str
    policy_file: str
    tool: str
    rule: str
    text: str
    folders: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()


class Waiting(NamedTuple):
    path: Path
    asked: float
    question: Question
    state: SharedState | None = None  # among replicas, it is a row there, with the file's name

    def answer(self, *, agreed: bool) -> None:
        """Raises `FileNotFoundError` if it waits no more."""
        if self.state:
            if not self.state.run_now(_APPROVE if agreed else _REFUSE, self.path.name).changed:
                raise FileNotFoundError
        elif agreed:
            os.utime(self.path)  # the ten minutes start now
            self.path.rename(self.path.with_suffix(".approved"))
        else:
            self.path.unlink()


def _folder(policy: Policy) -> Path:
    return Path(policy.state_folder, "questions")


def make_folder(policy: Policy) -> None:
    os.makedirs(policy.state_folder, 0o700, exist_ok=True)
    _folder(policy).mkdir(0o700, exist_ok=True)


def _age(path: Path) -> float:
    with suppress(FileNotFoundError):
        return time.time() - path.stat().st_mtime
    return float("inf")


def waiting(policy: Policy) -> list[Waiting]:
    """Those of this policy's servers, or of all if it has no file. The oldest is first."""
    found = []
    if state := shared_state(policy):
        for name, asked, text in state.run_now(_ALL).rows:
            found.append(Waiting(Path(name), asked, msgspec.json.decode(text, type=Question), state))
    for path in _folder(policy).glob("*/*.waiting"):
        with suppress(FileNotFoundError, msgspec.DecodeError):
            question = msgspec.json.decode(path.read_bytes(), type=Question)
            is_its = not policy.source or question.policy_file == _source(policy)
            if question.version == FORMAT and is_its and _age(path) < KEPT_SECONDS:
                found.append(Waiting(path, path.stat().st_mtime, question))
    return sorted(found, key=lambda each: each.asked)


def _source(policy: Policy) -> str:
    return encodable(os.path.realpath(policy.source)) if policy.source else ""


def _project_folders(policy: Policy) -> tuple[str, ...]:
    """Where a relative path starts, and then those that a call could change."""
    grants = [grant for files in (policy.files, *policy.server_files.values()) for grant in files.grants]
    shown = [*grants[:1], *(grant for grant in grants if grant.write)]
    return tuple(dict.fromkeys(encodable(grant.path) for grant in shown))


class Questions:
    """One user's. A file's name is a digest of the scope, the call and the question, so a yes fits nothing else."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._user = policy.user or local_user()
        self._folder = _folder(policy) / digest(self._user).hex()[:32]
        self._state = shared_state(policy)

    def _path(self, tool: str, arguments: object, question: Decision) -> Path:
        source = "" if self._state else _source(self._policy)
        bound_to = source, scope(self._policy), self._user, tool, arguments, question.rule, question.reason
        return self._folder / f"{digest(bound_to).hex()}.waiting"

    async def take_approval(self, tool: str, arguments: object, question: Decision) -> bool:
        """Of several servers that try, only one can remove the file."""
        path = self._path(tool, arguments, question)
        if self._state:
            return bool((await self._state.run(_TAKE, path.name)).changed)
        path = path.with_suffix(".approved")
        with suppress(OSError):
            is_fresh = _age(path) < PATIENCE_SECONDS
            path.unlink()
            return is_fresh
        return False

    async def leave(self, tool: str, arguments: object, question: Decision) -> None:
        path = self._path(tool, arguments, question)
        policy = self._policy
        where = _project_folders(policy), policy.groups
        text = Question(FORMAT, self._user, _source(policy), tool, question.rule, question.reason, *where)
        if self._state:
            await self._state.run(_LEAVE, path.name, self._user, msgspec.json.encode(text))
            await self._state.run(_PRUNE, self._user)
            return
        try:
            make_folder(self._policy)
            self._folder.mkdir(0o700, exist_ok=True)
            path.write_bytes(msgspec.json.encode(text))
            self._prune()
        except OSError as error:
            reason = f"a person must confirm this, and the question cannot be kept in {self._folder}: {error.strerror}"
            raise Denied(deny(question.rule, reason, "The user can mend that.")) from None

    def _prune(self) -> None:
        """A flood of questions pushes out older questions, but no answer."""
        newest_first = sorted(self._folder.glob("*.waiting"), key=_age)
        stale = [path for path in self._folder.iterdir() if _age(path) > KEPT_SECONDS]
        for path in (*newest_first[MAX_WAITING:], *stale):
            path.unlink(missing_ok=True)
