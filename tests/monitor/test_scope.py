"""A yes that was given for some of a user's groups does not hold for others."""

import asyncio

import pytest

from stockade.monitor.asking.waiting import Questions
from stockade.protocol import asked
from stockade.registry import installation
from stockade_policy.decision import confirm
from stockade_policy.loading.load import for_user, load
from support import approve, write_policy

CALL = "write_file", {}, confirm("tools.confirm", "Allow?")


@pytest.fixture
def team(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))

    def team(**http):
        groups = {name: {"claim": {"groups": name}} for name in ("stage", "prod")}
        oauth = {"issuer": "https://login.example", "audience": "stockade"}
        file = write_policy(tmp_path, http={"oauth": oauth, "groups": groups, **http})
        shared = load(str(file), installation(), shared=True)
        return [for_user(shared, "ada", installation(), [name]) for name in groups]

    return team


def test_a_yes_from_approve(team):
    stage, prod = team()
    asyncio.run(Questions(stage).leave(*CALL))
    assert "as a member of stage" in approve("y")
    assert not asyncio.run(Questions(prod).take_approval(*CALL))
    assert asyncio.run(Questions(stage).take_approval(*CALL))


def test_a_confirmation_that_replicas_share(team, cluster):
    name = cluster.database("SELECT")
    stage, prod = team(state=cluster.url(name, name))
    question = asked.Asked("question", [])
    asyncio.run(asked.add(stage, "call", "state", question))
    assert asyncio.run(asked.take(prod, "call", "state")) is None
    assert asyncio.run(asked.take(stage, "call", "state")) == question


@pytest.mark.parametrize("variable", ["PGHOST", "FORGE_TOKEN"])
def test_a_variable_that_is_not_expanded_in_the_policy(tmp_path, monkeypatch, variable):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    git = {"remotes": [{"url": "https://forge.example/a/b", "token_env": "FORGE_TOKEN"}]}
    file = write_policy(tmp_path, git=git, postgres={"databases": {"shop": {"url": "postgresql:///shop"}}})

    def questions(value):
        monkeypatch.setenv(variable, value)
        return Questions(load(str(file), installation()))

    asyncio.run(questions("stage").leave(*CALL))
    approve("y")
    assert not asyncio.run(questions("prod").take_approval(*CALL))
    assert asyncio.run(questions("stage").take_approval(*CALL))
