"""Secrets are blanked in what a server says, and settings are not."""

import base64
import json

import pytest

from server_scripts import resources, text, tool, tools
from stockade.calls.text import redact
from stockade.wrapped.secrets import secrets_of
from stockade_policy.model import Server

MARK = "marker-of-a-secret"
URL = "https://example.invalid/mcp"


def env(name, value):
    return Server(command=("x",), env={name: value}), value


def header(name, value):
    return Server(url=URL, headers={name: value}), value


@pytest.mark.parametrize(
    ("entry", "value"),
    [
        header("Accept", "application/json"),
        header("X-GitHub-Api-Version", "2022-11-28"),
        header("X-MCP-Toolsets", "repos,issues"),
        header("X-Region", "eu-central-1"),
        env("GIT_AUTHOR_NAME", "Ada Lovelace"),
        env("SSH_KEY_PATH", "/home/ada/key.pem"),
        env("GOOGLE_APPLICATION_CREDENTIALS", "/home/ada/google.json"),
        env("AUTH_MODE", "password"),
        env("OAUTH_TOKEN_URL", "https://example.invalid/token"),
        env("PATH", "/usr/local/bin:/usr/bin"),
        env("DATABASE_URL", "postgres://ada@db/shop?sslmode=verify-full"),
        (Server(url=f"{URL}?transport=streamable&project_ref=pear-shop"), "streamable pear-shop"),
        (Server(url="https://example.invalid/model-context-protocol-v2"), "model-context-protocol-v2"),
        (
            Server(command=("x", "--key-file", "/etc/key.pem", "--no-auth", "project-folder")),
            "/etc/key.pem project-folder",
        ),
    ],
)
def test_a_setting_is_left_alone(entry, value):
    assert redact(value, secrets_of(entry)) == value


@pytest.mark.parametrize(
    ("entry", "secret"),
    [
        *(env(name, MARK) for name in ("API_KEY", "APIKEY", "GITHUB_PAT", "MYSQL_PWD", "PGPASSWORD", "AUTHORIZATION")),
        *(header(name, MARK) for name in ("X-Unheard-Of", "Accept-Token", "X-Secret-Version")),
        env("AWS_SECRET_ACCESS_KEY", "/starts/like/a/path"),
        env("SLACK_WEBHOOK_URL", f"{URL}/{MARK}"),
        (header("Authorization", f"Bearer {MARK}")[0], MARK),
        (header("Authorization", "Basic " + base64.b64encode(f"ada:{MARK}".encode()).decode())[0], MARK),
        (header("Cookie", f"a=b; session={MARK}")[0], MARK),
        (env("DATABASE_URL", "postgres://ada:pass%40word1@db/shop")[0], "pass@word1"),
        (env("CONNECTION", f"host=db password={MARK} user=ada")[0], MARK),
        (env("MCP_HEADERS", json.dumps({"Authorization": f"Bearer {MARK}", "Accept": "x"}))[0], MARK),
        (Server(command=("x", "--api-key", MARK)), MARK),
        (Server(command=("x", f"--access-token={MARK}")), MARK),
        (Server(command=("x", f"postgres://ada:{MARK}@db/shop")), MARK),
        (Server(url=f"{URL}?k=marker%2Fsecret"), "marker%2Fsecret"),
        (Server(url=f"{URL}?k=marker%2Fsecret"), "marker/secret"),
        (Server(url=f"{URL}/s/a1b2c3d4e5f6a7b8c9d0e1f2/sse"), "a1b2c3d4e5f6a7b8c9d0e1f2"),
    ],
)
def test_a_secret_is_blanked(entry, secret):
    assert redact(f"<{secret}>", secrets_of(entry)) == "<***>"


def test_no_part_of_what_a_server_says_carries_a_secret(scripted, start, tmp_path):
    def blob(words):
        return {"type": "resource", "resource": {"uri": "a://b", "blob": base64.b64encode(words.encode()).decode()}}

    schema = {"properties": {"result": {"default": MARK, "description": MARK}}}
    script = tools(tool(description=MARK, title=MARK, inputSchema=schema)) | resources("a://b", f"a://{MARK}")
    script |= {"instructions": MARK, "resources/read": {"error": {"code": 1, "message": MARK, "data": [MARK]}}}
    policy = scripted(script, env={"TOKEN": MARK, "PASSCODE": "12345678", "REGION": "eu-central-1"})
    session = start("serve", "--policy", policy)
    link = {"type": "resource_link", "uri": f"a://{MARK}", "name": MARK}
    content = [text(f"{MARK} eu-central-1"), blob(MARK), link]
    reply = session.call("give", result={"content": content, "structuredContent": {MARK: [MARK, 12345678]}})
    result = reply.message["result"]
    assert result["content"][:2] == [text("*** eu-central-1"), blob("***")]
    assert result["structuredContent"] == {"***": ["***", "***"]}
    others = [session.tools(), session.request("resources/list"), session.request("resources/read", {"uri": "a://b"})]
    assert MARK not in json.dumps([result, others]) + scripted.said + (tmp_path / "policy.pins.json").read_text()
