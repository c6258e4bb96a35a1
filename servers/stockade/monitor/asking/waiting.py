"""Questions that a client cannot put to the person. Each waits in a store, where `stockade approve` answers it."""

import os

from stockade.calls.text import encodable
from stockade.monitor.asking.question_stores import (
    FORMAT,
    Question,
    QuestionFiles,
    QuestionRows,
    QuestionStore,
    Waiting,
)
from stockade.monitor.asking.scope import scope
from stockade.monitor.asking.wording import digest
from stockade.monitor.state.shared import shared_state
from stockade_policy.decision import Decision
from stockade_policy.loading.load import local_user
from stockade_policy.policy import Policy


def make_folder(policy: Policy) -> None:
    QuestionFiles(policy.state_folder).make_folder()


def waiting(policy: Policy) -> list[Waiting]:
    """Return the open questions of this policy's servers, oldest first. With no policy file, return every server's."""
    found = list(QuestionFiles(policy.state_folder).waiting())
    if policy.source:
        found = [each for each in found if each.question.policy_file == _source(policy)]
    if state := shared_state(policy):
        found += QuestionRows(state).waiting()
    return sorted(found, key=lambda each: each.asked)


def _source(policy: Policy) -> str:
    return encodable(os.path.realpath(policy.source)) if policy.source else ""


def _project_folders(policy: Policy) -> tuple[str, ...]:
    """Return the folder where relative paths start, and then the folders that a call could change."""
    grants = [grant for files in (policy.files, *policy.server_files.values()) for grant in files.grants]
    shown = [*grants[:1], *(grant for grant in grants if grant.write)]
    return tuple(dict.fromkeys(encodable(grant.path) for grant in shown))


class Questions:
    """The waiting questions of one user."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._user = policy.user or local_user()
        state = shared_state(policy)
        self._has_replicas = state is not None
        self._store: QuestionStore = QuestionRows(state) if state else QuestionFiles(policy.state_folder)

    def _name(self, tool: str, arguments: object, question: Decision) -> str:
        """Return a digest of the scope, the call and the question, so that a yes cannot be used for anything else."""
        source = "" if self._has_replicas else _source(self._policy)  # each replica may keep the policy at another path
        bound_to = source, scope(self._policy), self._user, tool, arguments, question.rule, question.reason
        return f"{digest(bound_to).hex()}.waiting"

    async def take_approval(self, tool: str, arguments: object, question: Decision) -> bool:
        return await self._store.take_approval(self._name(tool, arguments, question), self._user)

    async def leave(self, tool: str, arguments: object, question: Decision) -> None:
        policy = self._policy
        where = _project_folders(policy), policy.groups
        stored = Question(FORMAT, self._user, _source(policy), tool, question.rule, question.reason, *where)
        await self._store.leave(self._name(tool, arguments, question), stored)
