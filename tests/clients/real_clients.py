"""Real MCP clients, each with a home of its own and a network that holds only its scripted model."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager

from clients import scripted_model
from harness import node_package
from support import plant, stockade

PORT = 8321  # always free: the network namespace is new
URL = f"http://127.0.0.1:{PORT}"

# Runs in the client's network namespace. It hands a listening socket out to the test, and becomes the client.
_LISTEN_THEN_RUN = f"""
import os, socket, sys
with socket.socket(fileno=int(sys.argv[1])) as test, socket.create_server(("127.0.0.1", {PORT})) as listener:
    socket.send_fds(test, [b"."], [listener.fileno()])
os.execvp(sys.argv[2], sys.argv[2:])
"""

_IN_A_TERMINAL = """
import os, pty, sys, termios
child, terminal = pty.fork()
if not child:
    os.execvp(sys.argv[1], sys.argv[1:])
termios.tcsetwinsize(terminal, (40, 120))
while shown := os.read(terminal, 4096):
    os.write(1, shown)
"""


class Client:
    """Each runs in the mode that asks the person least, so that only its settings stand in the model's way."""

    UNATTENDED = ()

    def __init__(self, folder):
        self.home, self.project = folder / "home", folder / "project"
        self.home.mkdir()
        self.project.mkdir()
        self.env = {"HOME": str(self.home), "PATH": os.environ["PATH"], "LANG": "C.UTF-8", "TERM": "xterm"}

    def variables(self):
        return {}

    def tool(self, server, name):
        return f"mcp__{server}__{name}"

    def stockade(self, *arguments, folder=""):
        return stockade(*arguments, env=self.env, prefix=["env", "--chdir", self.project / folder])

    @contextmanager
    def run(self, *options, folder="", interactive=False):
        """Start the client on a prompt, and give the model that has just received it."""
        command = [sys.executable, "-c", _IN_A_TERMINAL, *self.interactive()] if interactive else self.command()
        ours, theirs = socket.socketpair()
        isolated = ["bwrap", "--dev-bind", "/", "/", "--unshare-net"]
        listen = [sys.executable, "-I", "-S", "-c", _LISTEN_THEN_RUN, str(theirs.fileno())]
        with ours, theirs, tempfile.TemporaryFile("w+") as output:
            process = subprocess.Popen(
                [*isolated, "--die-with-parent", *listen, *command, *options],
                cwd=self.project / folder,
                env=self.env | self.variables(),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
            )
            theirs.close()
            model = self.api(socket.socket(fileno=socket.recv_fds(ours, 1, 1)[1][0]))
            threading.Thread(target=lambda: (process.wait(), model.requests.put(None)), daemon=True).start()
            try:
                model.wait()
                while interactive and not model.request.get("tools"):  # it also asks for a title
                    model.wait()
                yield model
                if not interactive:
                    model.finish()
                    assert process.wait(scripted_model.PATIENCE_SECONDS) == 0
            finally:
                process.kill()
                process.wait()
                model.close()
                output.seek(0)
                print(output.read()[-4000:])  # pytest shows it after a failure


class ClaudeCode(Client):
    api = scripted_model.Anthropic

    def variables(self):
        return {
            "ANTHROPIC_BASE_URL": URL,
            "ANTHROPIC_API_KEY": "scripted",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "ENABLE_TOOL_SEARCH": "false",  # so that each request lists every tool
            "MCP_CONNECTION_NONBLOCKING": "0",  # and the first one waits for the servers
            "MCP_CONNECT_TIMEOUT_MS": "60000",
            "IS_SANDBOX": "1",  # without it, root may not skip the permission prompts
        }

    def command(self):
        scope = node_package("claude-code", "2.1.358", "@anthropic-ai").parent
        return [min(scope.glob("claude-code-linux-*/claude")), "-p", "Go.", "--dangerously-skip-permissions"]

    def interactive(self):
        answered = {
            "hasCompletedOnboarding": True,
            "customApiKeyResponses": {"approved": ["scripted"]},
            "projects": {str(self.project): {"hasTrustDialogAccepted": True}},
        }
        plant(self.home, {".claude.json": json.dumps(answered)})
        return [self.command()[0], "Go."]


class Codex(Client):
    api = scripted_model.OpenAI
    UNATTENDED = ("--dangerously-bypass-approvals-and-sandbox",)

    def __init__(self, folder):
        super().__init__(folder)
        self.config = self.home / ".codex/config.toml"
        provider = f'name = "scripted"\nbase_url = "{URL}/v1"\nwire_api = "responses"\n'
        trust = f'[projects.{json.dumps(str(self.project))}]\ntrust_level = "trusted"\n'
        text = f'model = "scripted"\nmodel_provider = "scripted"\n\n[model_providers.scripted]\n{provider}\n{trust}'
        plant(self.home, {".codex/config.toml": text})

    def command(self):
        scope = node_package("codex", "0.177.3", "@openai").parent
        return [min(scope.glob("codex-linux-*/vendor/*/bin/codex")), "exec", "--skip-git-repo-check", "Go."]


class GeminiCLI(Client):
    api = scripted_model.Google

    def tool(self, server, name):
        return f"mcp_{server}_{name}"

    def variables(self):
        return {"GOOGLE_GEMINI_BASE_URL": URL, "GEMINI_API_KEY": "scripted", "GEMINI_CLI_NO_RELAUNCH": "1"}

    def __init__(self, folder):
        super().__init__(folder)
        settings = {
            "security": {"auth": {"selectedType": "gemini-api-key"}},
            "privacy": {"usageStatisticsEnabled": False},
        }
        trusted = {str(self.project): "TRUST_FOLDER"}
        plant(
            self.home / ".gemini", {"settings.json": json.dumps(settings), "trustedFolders.json": json.dumps(trusted)}
        )

    def command(self):
        package = node_package("gemini-cli", "0.72.0", "@google")
        return ["node", package / "bundle/gemini.js", "-p", "Go.", "--yolo", "--model", "gemini-2.5-pro"]

    def interactive(self):
        return [*self.command()[:2], "-i", "Go.", "--model", "gemini-2.5-pro"]
