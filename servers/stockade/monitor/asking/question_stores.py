"""Where a question waits for `stockade approve`: in a file, or among replicas in a row of their database."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

import msgspec

from stockade.calls.tool import Denied
from stockade.monitor.asking.wording import ANSWER_SECONDS, digest
from stockade.monitor.state.shared import NOW, SharedState
from stockade_policy.decision import deny

FORMAT = 1
KEPT_SECONDS = 3600  # how long a question waits for an answer
MAX_WAITING = 50  # for each user

_APPROVE = f"UPDATE stockade_waiting SET approved = true, made = {NOW} WHERE name = %s AND NOT approved"
_REFUSE = "DELETE FROM stockade_waiting WHERE name = %s AND NOT approved"
_ALL = f"SELECT name, made, question FROM stockade_waiting WHERE NOT approved AND made > {NOW} - {KEPT_SECONDS}"
_TAKE = f"DELETE FROM stockade_waiting WHERE name = %s AND approved AND made > {NOW} - {ANSWER_SECONDS}"
_LEAVE = f"""INSERT INTO stockade_waiting VALUES (%s, %s, {NOW}, false, %s)
    ON CONFLICT (name) DO UPDATE SET made = excluded.made, approved = false"""
_PRUNE = f"""DELETE FROM stockade_waiting WHERE made < {NOW} - {KEPT_SECONDS} OR name IN (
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
    asked: float
    question: Question
    # Takes whether the person agrees. Raises `FileNotFoundError` if the question no longer waits.
    answer: Callable[[bool], None]


class QuestionStore(Protocol):
    """A question's name ends in `.waiting`."""

    async def leave(self, name: str, question: Question) -> None:
        """Store the question. Raise `Denied` if that fails."""

    async def take_approval(self, name: str, user: str) -> bool:
        """Use up the person's yes to this question, if there is one. Of several servers that try, only one gets it."""

    def waiting(self) -> Iterator[Waiting]:
        """Yield the unanswered questions of all users."""


class QuestionFiles:
    """Keeps questions as files, in a folder for each user. A yes renames the file to end in `.approved`."""

    def __init__(self, state_folder: str) -> None:
        self._folder = Path(state_folder, "questions")

    def make_folder(self) -> None:
        os.makedirs(self._folder.parent, 0o700, exist_ok=True)
        self._folder.mkdir(0o700, exist_ok=True)

    def _folder_of(self, user: str) -> Path:
        return self._folder / digest(user).hex()[:32]

    async def leave(self, name: str, question: Question) -> None:
        folder = self._folder_of(question.user)
        try:
            self.make_folder()
            folder.mkdir(0o700, exist_ok=True)
            (folder / name).write_bytes(msgspec.json.encode(question))
            _prune(folder)
        except OSError as error:
            reason = f"a person must confirm this, and the question cannot be kept in {folder}: {error.strerror}"
            raise Denied(deny(question.rule, reason, "The user can mend that.")) from None

    async def take_approval(self, name: str, user: str) -> bool:
        path = (self._folder_of(user) / name).with_suffix(".approved")
        with suppress(OSError):
            is_fresh = _age(path) < ANSWER_SECONDS
            path.unlink()
            return is_fresh
        return False

    def waiting(self) -> Iterator[Waiting]:
        for path in self._folder.glob("*/*.waiting"):
            with suppress(FileNotFoundError, msgspec.DecodeError):
                question = msgspec.json.decode(path.read_bytes(), type=Question)
                if question.version == FORMAT and _age(path) < KEPT_SECONDS:
                    yield Waiting(path.stat().st_mtime, question, partial(self._answer, path))

    def _answer(self, path: Path, agreed: bool) -> None:
        if agreed:
            os.utime(path)  # the yes is good for ANSWER_SECONDS from now
            path.rename(path.with_suffix(".approved"))
        else:
            path.unlink()


def _age(path: Path) -> float:
    with suppress(FileNotFoundError):
        return time.time() - path.stat().st_mtime
    return float("inf")


def _prune(folder: Path) -> None:
    """Delete stale files and the oldest questions over the limit. A flood of questions cannot push out a yes."""
    newest_first = sorted(folder.glob("*.waiting"), key=_age)
    stale = [path for path in folder.iterdir() if _age(path) > KEPT_SECONDS]
    for path in (*newest_first[MAX_WAITING:], *stale):
        path.unlink(missing_ok=True)


class QuestionRows:
    """Keeps questions in the replicas' database. `replicas/database.py` creates the table."""

    def __init__(self, state: SharedState) -> None:
        self._state = state

    async def leave(self, name: str, question: Question) -> None:
        await self._state.run(_LEAVE, name, question.user, msgspec.json.encode(question))
        await self._state.run(_PRUNE, question.user)

    async def take_approval(self, name: str, user: str) -> bool:
        taken = await self._state.run(_TAKE, name)
        return bool(taken.changed)

    def waiting(self) -> Iterator[Waiting]:
        for name, asked, text in self._state.run_now(_ALL).rows:
            yield Waiting(asked, msgspec.json.decode(text, type=Question), partial(self._answer, name))

    def _answer(self, name: str, agreed: bool) -> None:
        if not self._state.run_now(_APPROVE if agreed else _REFUSE, name).changed:
            raise FileNotFoundError
