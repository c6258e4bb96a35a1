"""`stockade run`: a listed program, as the agent would get it, for a person at a terminal."""

import asyncio
import codecs
import os
import re
import select
import signal
import sys
import threading
from contextlib import suppress
from typing import Any, TextIO

import click

from stockade.assembly import build_gate
from stockade.calls.text import printable
from stockade.calls.tool import Reply
from stockade.cli.common import UserError, as_user_errors, load_policy
from stockade.command.plan import Command
from stockade.monitor.sandboxes.process import Control, Echo
from stockade.programs.terminal_output import without_escapes
from stockade_policy.policy import Policy

STOPPED = 124  # as `timeout` and `env` have them
NOT_RUN = 125

_COLOUR = re.compile(r"(\x1b\[[0-9;]{0,50}[mK])")
_CONTROL = re.compile(r"[\x00-\x07\x0b\x0c\x0e-\x1f\x7f-\x9f]")


class _Person:
    name = "stockade run"
    request_id = None
    parent_span = ""
    connection = ""
    idempotency_key = None
    progress = None
    stateless = False

    def __init__(self) -> None:
        self.trace_id = os.urandom(16).hex()
        self.can_ask = sys.stdin.isatty()
        self.keyboard = threading.Lock()  # held while a question is open, so that the program does not get the answer

    async def ask(self, question: str) -> bool:
        with self.keyboard:
            return click.confirm(question, err=True)

    async def sample(self, params: dict[str, Any]) -> None:
        return None


def _echo(stream: TextIO, control: Control) -> Echo:
    """A terminal gets colours and no other order: some can set the clipboard, or type into the shell."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def write(data: bytes) -> None:
        if stream.isatty():
            parts = _COLOUR.split(decoder.decode(data))
            parts[::2] = [_CONTROL.sub("", without_escapes(text)) for text in parts[::2]]
            data = "".join(parts).encode()
        try:
            stream.buffer.write(data)
            stream.buffer.flush()
        except BrokenPipeError:
            control.stop("its output is no longer read")

    return write


def _pass_input_on(target: int, keyboard: threading.Lock) -> None:
    """Through a pipe, since a program could open the terminal or the file itself for writing."""
    with suppress(OSError), open(target, "wb") as pipe:
        while select.select([0], [], []):
            with keyboard:
                if not select.select([0], [], [], 0)[0]:
                    continue
                data = os.read(0, 1 << 16)
            if not data:
                return
            pipe.write(data)
            pipe.flush()


async def _call(policy: Policy, words: tuple[str, ...]) -> Reply:
    gate = build_gate(policy, ["command"])
    service = gate.tools["run_command"][0]
    assert isinstance(service, Command)
    person = _Person()
    terminal = service.terminal = Control()
    terminal.echo = _echo(sys.stdout, terminal), _echo(sys.stderr, terminal)
    terminal.stdin, feed = os.pipe()
    feeding = threading.Thread(target=_pass_input_on, args=(feed, person.keyboard), daemon=True)
    terminal.started.add_done_callback(lambda _: feeding.start())
    arguments: dict[str, Any] = {"command": list(words)}
    if policy.files.grant_for(os.getcwd()):
        arguments["directory"] = os.getcwd()
    try:
        await gate.recover()
        call = asyncio.create_task(gate.call("run_command", arguments, person))
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, _interrupt, call, terminal)
        return await call
    finally:
        await gate.close()


def _interrupt(call: asyncio.Task[Reply], terminal: Control) -> None:
    terminal.stop("you interrupted it")
    if not terminal.started.done():
        call.cancel()


def run(policy_file: str | None, words: tuple[str, ...]) -> None:
    if not policy_file:
        raise UserError("This needs --policy FILE or STOCKADE_POLICY, such as --policy .stockade/policy.yaml.")
    try:
        with as_user_errors():
            reply = asyncio.run(_call(load_policy(policy_file), words))
    except asyncio.CancelledError:
        sys.exit(STOPPED)
    if sys.stdout.isatty():
        click.echo(click.style("", reset=True), nl=False)
    for said in filter(None, (reply.text, reply.notice)):
        click.secho(printable(said), fg="red" if reply.failed else "yellow", err=True)
    if reply.exit_code is None:
        sys.exit(NOT_RUN if reply.text else STOPPED)
    sys.exit(NOT_RUN if reply.failed else reply.exit_code)
