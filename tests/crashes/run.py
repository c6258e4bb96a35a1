"""One real run of a server or a command, to its end or to a chosen crash."""

import json
import os
import signal
import tempfile
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from datetime import datetime

from crashes import disk
from crashes.tracer import Traced

PATIENCE_SECONDS = 120


@dataclass
class Job:
    words: list[str]
    env: dict[str, str]
    project: str
    state: str
    warm_up: list = field(default_factory=list)  # tool calls that come first, and count as synced
    calls: list = field(default_factory=list)
    syncs_work: bool = True


@dataclass
class Recording:
    began: str = ""
    calls: list[str] = field(default_factory=list)  # those that changed or synced something
    # For each kind of crash, the different states that it can leave, each with its rank for a sample.
    states: dict[str, dict] = field(default_factory=dict)
    locked: list[bool] = field(default_factory=list)  # for each state after a kill: whether a lock of git is held
    lost: list[str] = field(default_factory=list)


class Client:
    """Sends each request when the one before it is answered. It never waits, since the server may be stopped."""

    def __init__(self, stack, calls):
        stdin, requests = os.pipe()
        replies, stdout = os.pipe()
        self.streams = stdin, stdout
        for descriptor in (stdin, replies, stdout):
            stack.callback(os.close, descriptor)
        os.set_blocking(replies, False)
        self._replies = replies
        self._requests = stack.enter_context(os.fdopen(requests, "wb", buffering=0))
        self._calls = calls
        self._unread = b""
        self.answered = -1
        hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
        self._send(id=0, method="initialize", params=hello)

    def _send(self, **message):
        self._requests.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")

    def poll(self):
        with suppress(BlockingIOError):
            self._unread += os.read(self._replies, 1 << 16)
        *lines, self._unread = self._unread.split(b"\n")
        for reply in (message for message in map(json.loads, lines) if "id" in message):
            assert "result" in reply and not reply["result"].get("isError"), reply
            self.answered = reply["id"]
            if not self.answered:
                self._send(method="notifications/initialized")
            if self.answered == len(self._calls):
                self._requests.close()
            else:
                tool, arguments = self._calls[self.answered]
                self._send(id=self.answered + 1, method="tools/call", params={"name": tool, "arguments": arguments})


def _give_up(*_):
    raise TimeoutError("the traced command hangs")


def run(job, crash=None, number=None):
    """With `crash`, everything is killed as soon as that kind of crash would leave the state with this number."""
    signal.signal(signal.SIGALRM, _give_up)
    signal.alarm(PATIENCE_SECONDS)
    with ExitStack() as stack:
        stack.callback(signal.alarm, 0)
        output = stack.enter_context(tempfile.TemporaryFile())
        client = Client(stack, job.warm_up + job.calls) if job.calls else None
        streams = client.streams if client else (output.fileno(), output.fileno())
        recording = Recording()
        model = None
        outlines = set()

        def begin():
            nonlocal model
            model = stack.enter_context(closing(disk.Disk(job.project, job.state, job.syncs_work)))
            kinds = [disk.KILL, disk.ALL_DATA, disk.SOME_DATA]
            kinds += [disk.PROJECT_BEHIND, disk.HISTORY_BEHIND] if model.two_file_systems else []
            recording.began = datetime.now().isoformat()
            recording.states = {kind: {} for kind in ([crash] if crash else kinds)}

        if not job.warm_up:
            begin()
        traced = Traced(job.words, job.env, (*streams, output.fileno()))
        try:
            for call in traced.calls(before=lambda call: model and model.before(call)):
                if model and model.after(call):
                    recording.calls.append(call.name)
                    for kind, states in recording.states.items():
                        if (signature := model.signature(kind)) is not None and signature not in states:
                            outline = kind, model.outline(kind)
                            states[signature] = outline not in outlines, model.exposure
                            outlines.add(outline)
                            if kind == disk.KILL:
                                recording.locked.append(model.has_git_lock)
                    if crash and len(recording.states[crash]) > number:
                        break
                if client:
                    client.poll()
                    if not model and client.answered >= len(job.warm_up):
                        begin()
        finally:
            traced.kill()
        assert not traced.exit_code, os.pread(output.fileno(), 1 << 16, 0).decode()
        if crash:
            recording.lost = model.suffer(crash, seed=number)
        return recording
