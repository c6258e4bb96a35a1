"""A process that has imported the product, and forks to run `python -I -m stockade ...`.

`forking.py` is the other end.
"""

import atexit
import gc
import importlib
import json
import os
import runpy
import socket
import sys
import threading
from pathlib import Path

MODULES = (
    "anyio._backends._asyncio",
    "click",
    "jwt",
    "mcp",
    "mcp.server.lowlevel",
    "mcp.server.runner",
    "mcp.server.streamable_http_manager",
    "msgspec",
    "psycopg",
    "re2",
    "rich.console",
    "rich.table",
    "stockade.cli.audit",
    "stockade.cli.changes",
    "stockade.cli.main",
    "stockade.cli.policy_check",
    "stockade.cli.policy_explain",
    "stockade.cli.servers",
    "stockade.cli.undo",
    "stockade.command.plan",
    "stockade.filesystem.plan",
    "stockade.git.plan",
    "stockade.meta_tools.code_mode",
    "stockade.postgres.plan",
    "stockade.protocol.server",
    "stockade.wrapped.plan",
    "uvicorn",
    "uvloop",
    "yaml",
)
MAX_REQUEST = 1 << 17


def serve(channel):
    """Fork for each request. Only the forks return, each with its request and its three standard descriptors."""
    while True:
        message, descriptors, _, _ = socket.recv_fds(channel, MAX_REQUEST, 3)
        if not message:
            sys.exit()
        # The middle process ends at once, which leaves its child for the test to adopt.
        pid_reader, pid_writer = os.pipe()
        middle = os.fork()
        if middle == 0:
            child = os.fork()
            if child == 0:
                os.close(pid_reader)
                os.close(pid_writer)
                return json.loads(message), descriptors
            os.write(pid_writer, str(child).encode())
            os._exit(0)
        os.close(pid_writer)
        os.waitpid(middle, 0)
        channel.send(os.read(pid_reader, 32))
        for descriptor in (pid_reader, *descriptors):
            os.close(descriptor)


def replace_streams(descriptors):
    for number, descriptor in enumerate(descriptors):
        os.dup2(descriptor, number)
        os.close(descriptor)
    # The old objects remember what kind of file they were opened on.
    sys.stdin = sys.__stdin__ = os.fdopen(0, errors=sys.stdin.errors, closefd=False)
    sys.stdout = sys.__stdout__ = os.fdopen(1, "w", errors=sys.stdout.errors, closefd=False)
    sys.stderr = sys.__stderr__ = os.fdopen(2, "w", buffering=1, errors=sys.stderr.errors, closefd=False)


def replace_environment(env):
    os.environ.clear()
    os.environ.update(env)
    # /proc/PID/environ shows the memory that exec filled. A test that looks there for a secret must be able to find it.
    fields = Path("/proc/self/stat").read_text().rpartition(") ")[2].split()
    start, end = int(fields[47]), int(fields[48])
    block = b"".join(os.fsencode(f"{name}={value}\0") for name, value in env.items())
    assert len(block) <= end - start, "the environment does not fit"
    with open("/proc/self/mem", "r+b", buffering=0) as memory:
        memory.seek(start)
        memory.write(block.ljust(end - start, b"\0"))


def leave(code):
    """As the interpreter does, but without freeing each object, which would copy every page of the fork."""
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


def main():
    gc.disable()
    for name in MODULES:
        importlib.import_module(name)
    gc.freeze()  # a collection in a fork would copy every page that it looks at
    gc.enable()

    with socket.socket(fileno=int(sys.argv[1])) as channel:
        request, descriptors = serve(channel)

    replace_streams(descriptors)
    replace_environment(request["env"])
    os.chdir(request["cwd"])
    os.umask(request["umask"])
    if request["new_session"]:
        os.setsid()
    sys.argv = [request["module"], *request["arguments"]]
    try:
        runpy.run_module(request["module"], run_name="__main__", alter_sys=True)
    except SystemExit as ended:
        if not isinstance(ended.code, int):
            raise
        leave(ended.code)
    leave(0)


if __name__ == "__main__":
    main()
