"""Secrets are blanked in what a server says, and settings are not."""

import base64
import html
import json
from urllib.parse import quote, quote_plus

import pytest

from server_scripts import resources, text, tool, tools
from stockade.wrapped.blanking import blanked, redact
from stockade.wrapped.secrets import secrets_of
from stockade_policy.model import Server
from support import eventually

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
        env("AUTH_USER", "administrator"),
        env("AUTH0_DOMAIN", "dev-x8k2j3.us.auth0.com"),
        env("OAUTH_SCOPES", "read:user,repo"),
        env("PROXY_BYPASS", "localhost,127.0.0.1"),
        header("X-Project-Id", "0b9f6c1e-52a7-4c1d-9e3b-7a5d2f8c4e61"),
        (Server(command=("x", "--enable-auth", "production")), "--enable-auth production"),
        (Server(command=("x", "--require-token", "my-project")), "my-project"),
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
        env("SLACK_TOKEN_USER", "xoxp-marker"),
        env("API_KEY_PROVIDER", "sk-marker-of-it"),
        env("AUTH_TYPE", "MARK5555abcd"),
        env("DB_PASSWORD_HOST", MARK),
        env("VERCEL_PROTECTION_BYPASS", "MARK33333333"),
        env("SECRET_URL", "https://h.example/s/abcdefgh"),
        env("SECRET_PATH", "/abcdefgh"),
        env("KEY_PATH", "/MARK5555abcd"),
        env("API_KEY", "abcdefgh"),
        header("X-Workspace", "MARK5555abcd"),
        (env("GIT_AUTH_URL", "https://MARK5555abcd@h.example/a/b")[0], "MARK5555abcd"),
        (env("REMOTE", "https://ghp_marker:x-oauth-basic@h.example/a/b")[0], "ghp_marker"),
        (env("AUTH_URL", f"{URL}?code={MARK}")[0], MARK),
        (env("TOKEN_URL", f"{URL}/MARKabcdefgh")[0], "MARKabcdefgh"),
        (env("DATABASE_URL", f"postgres://me@corp:{MARK}@h/db")[0], MARK),
        (env("DATABASE_URL", "postgres://me:mark#[er?5@h/db")[0], "mark#[er?5"),
        (Server(url=f"https://me@corp.example:{MARK}@h.example/mcp"), MARK),
        (Server(command=("x", "--use-token", "ghp_marker")), "ghp_marker"),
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


@pytest.mark.parametrize(
    ("variables", "word"),
    [
        ({"DATABASE_URL": "postgresql://postgres:postgres@localhost/app"}, "postgres"),
        ({"DATABASE_URL": "mysql://root:password@localhost/app"}, "password"),
        ({"DATABASE_URL": "mysql://app_user1:app_user1@localhost/app"}, "app_user1"),
        ({"CONNECTION": "user=app_user1 password=app_user1"}, "app_user1"),
        ({"PGUSER": "app_user1", "PGPASSWORD": "app_user1"}, "app_user1"),
    ],
)
def test_a_common_password_is_blanked_only_in_its_place(variables, word):
    secrets = secrets_of(Server(command=("x",), env=variables))
    for place in ("pg://a:{}@h", "PGPASSWORD={}", '"password": "{}"', "--password {}", "password: {}"):
        assert redact(place.format(word), secrets) == place.format("***")
    assert redact(f"image: {word}:16, {word}_query", secrets) == f"image: {word}:16, {word}_query"
    assert blanked({"pwd": word, "image": word}, secrets) == {"pwd": "***", "image": word}
    assert redact(word, secrets_of(Server(command=("x",), env=variables | {"TOKEN": word}))) == "***"


def test_no_definition_is_dropped_for_a_common_password(scripted, start):
    script = tools(tool("postgres_query"), tool("create_user", inputSchema={"properties": {"password": {}}}))
    urls = {"A": "postgresql://postgres:postgres@localhost/app", "B": "mysql://root:password@localhost/app"}
    session = start("serve", "--policy", scripted(script, env=urls))
    assert {"postgres_query", "create_user"} <= session.tools().keys()
    reply = session.call("postgres_query", result={"content": [text(f"postgres:16 {urls['A']}")]})
    assert reply.text == "postgres:16 postgresql://postgres:***@localhost/app"


def test_it_is_said_why_a_pinned_tool_is_left_out(scripted, start):
    script = tools(tool(), tool("other", inputSchema={"properties": {MARK: {}}}))
    scripted(script)
    session = start("serve", "--policy", scripted(script, pin=False, env={"TOKEN": MARK}))
    why = "other is left out, since a name in its schema has a secret"
    assert not session.call("give").failed and why in session.call("other").text
    eventually(lambda: why in session.stderr)
    scripted(script, env={"TOKEN": MARK})
    assert "1 of the 2 tools" in scripted.said


ENCODERS = {
    "none": str,
    "path": quote,
    "form": quote_plus,
    "lower case": lambda value: quote_plus(value).lower(),
    "URL twice": lambda value: quote(quote(value, safe="")),
    "JSON": lambda value: json.dumps(value)[1:-1],
    "JSON twice": lambda value: json.dumps(json.dumps(value))[3:-3],
    "JSON in a URL": lambda value: quote(json.dumps(value)[1:-1]),
    "PHP": lambda value: json.dumps(value)[1:-1].replace("/", "\\/"),
    "Go": lambda value: json.dumps(value, ensure_ascii=False)[1:-1].replace("&", "\\u0026"),
    "HTML": html.escape,
    "bytes": lambda value: repr(value.encode())[2:-1],
}


@pytest.mark.parametrize("encode", ENCODERS.values(), ids=ENCODERS)
def test_an_escaped_secret_is_blanked(encode):
    secret = "+ab/cd== ä😀&\"'\\\\\n%9"
    secrets = secrets_of(env("API_KEY", secret)[0])
    assert redact(f"<{encode(secret)}>", secrets) == "<***>"
    other = encode(secret.replace("cd", "ce"))
    assert redact(other, secrets) == other


@pytest.mark.parametrize("name", ["SA", "GOOGLE_CREDENTIALS"])
def test_a_secret_inside_json_is_blanked(name):
    key = f"-----BEGIN PRIVATE KEY-----\n{MARK}+/=\n-----END PRIVATE KEY-----\n"
    settings = {"type": "service_account", "project_id": "shop-123456", "token_uri": "https://login.example/token"}
    value = json.dumps(settings | {"private_key": key, "more": [{"api_keys": {"live": "MARK5555abcd"}}]})
    for entry in (env(name, value)[0], Server(command=("x", f"--config={value}"))):
        secrets = secrets_of(entry)
        said = redact(" ".join([value, json.dumps(value), key, "MARK5555abcd"]), secrets)
        assert MARK not in said and "MARK5555abcd" not in said
        assert all(redact(setting, secrets) == setting for setting in settings.values())
