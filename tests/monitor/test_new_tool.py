"""A tool that is only a row in a table: its checks, locks and redaction follow from its argument types."""

import asyncio
from types import SimpleNamespace

import pytest

from stockade.calls import roles
from stockade.calls.arguments import Arguments, Content, Path, SourcePath, Text
from stockade.calls.tool import Reply, Tool, table
from stockade.meta_tools.plan import MetaTools
from stockade.monitor.gate import Gate
from stockade.monitor.sandboxes.launcher import Launcher
from stockade.monitor.service import Plan, Service
from stockade.registry import SERVERS, installation, service_class
from stockade_policy.loading.load import load
from support import audit_lines, plant, write_policy

CALLER = SimpleNamespace(
    name="", connection="", request_id=1, trace_id="", parent_span="", idempotency_key=None, can_ask=False
)


class Page(Arguments):
    target: Path
    body: Content


class Render(Arguments):
    template: SourcePath
    pages: tuple[Page, ...]


class Untyped(Arguments):
    target: str


class Named(Arguments):
    name: Text


class Newcomer(Service):
    name = "newcomer"
    tools = table(
        Tool("render", "", Render, "adds"), Tool("untyped", "", Untyped, "reads"), Tool("named", "", Named, "reads")
    )

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.events = []

    def offers(self, tool):
        return True

    def plan(self, tool, arguments):
        return Plan()

    async def run(self, tool, arguments, call):
        self.events.append("begin")
        await asyncio.sleep(0.02)
        self.events.append("end")
        return Reply("done")


@pytest.fixture
def newcomer(tmp_path):
    plant(tmp_path, {"out/x": "", "templates/x": ""})
    policy = load(str(write_policy(tmp_path, files={"write": ["out"], "read": ["templates"]})), installation())
    service = Newcomer(policy, Launcher(policy))
    gate = Gate(policy, service.launcher, [service])

    async def together(*calls):
        return await asyncio.gather(*(gate.call(name, arguments, CALLER) for name, arguments in calls))

    service.call = lambda *calls: asyncio.run(together(*calls))
    return service


def render(template="../templates/x", target="page"):
    return "render", {
        "template": template,
        "pages": [{"target": "first", "body": "MARK"}, {"target": target, "body": ""}],
    }


@pytest.mark.parametrize(
    "call",
    [
        render(template="/etc/passwd"),
        render(target="../templates/x"),
        render(target=".envrc"),
        ("untyped", {"target": "page"}),
        ("named", {"name": "nothing decides on this"}),
    ],
)
def test_it_fails_closed(newcomer, call):
    [refusal] = newcomer.call(call)
    assert refusal.text.startswith("Access denied") and newcomer.events == []
    assert newcomer.call(render())[0].text == "done"


def test_its_changes_take_turns_and_its_content_stays_out_of_the_log(newcomer, tmp_path):
    newcomer.call(render(), render())
    assert newcomer.events == ["begin", "end", "begin", "end"]
    assert audit_lines(tmp_path)[-1]["arguments"]["pages"][0] == {"target": "first", "body": "<4 characters>"}


def test_it_must_state_its_effect():
    with pytest.raises(TypeError, match="effect"):
        Tool("forgetful", "", Named)


def test_each_argument_of_our_tools_has_a_role():
    tools = [tool for service in (*map(service_class, SERVERS), MetaTools) for tool in service.tools.values()]
    content = {name for tool in tools for name in roles.content_names(tool)}
    assert content == {"content", "oldText", "newText", "stdin", "code"}


def test_the_registry_has_the_name_of_each_tool():
    for name, server in SERVERS.items():
        assert set(server.tools.split()) == set(service_class(name).tools), "bring SERVERS in registry.py up to date"
    listed = {tool for server in SERVERS.values() for tool in server.tools.split()}
    assert installation().tools == listed | set(MetaTools.tools)
