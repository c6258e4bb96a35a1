"""What is guarded by its name, or as a policy, for a person who has set nothing up."""

import itertools
import random

import pytest
from msgspec.structs import replace

from stockade.registry import installation
from stockade_policy.credentials import holds_credential
from stockade_policy.files import decide_path
from stockade_policy.loading.load import load
from support import CHECKOUT, write_policy

RUN_BY_THEMSELVES = (
    ".vscode/settings.json", "apps/web/.vscode/settings.json", ".vscode/extensions/x/package.json", "a.code-workspace",
    ".devcontainer/devcontainer.json", ".devcontainer/gpu/Dockerfile", ".devcontainer.json", ".github/hooks/a.json",
    ".github/workflows/copilot-setup-steps.yml", ".github/copilot/settings.local.json", ".github/mcp.json",
    ".github/lsp.json", ".github/agents/a.agent.md", ".github/extensions/a/extension.mjs", ".github/github-app.yml",
    ".copilot/hooks/a.json", ".copilot/mcp-config.json", ".claude/agents/a.md", ".vscode-server/data/Machine/x",
    ".idea/workspace.xml", ".idea/watcherTasks.xml", ".idea/startup.xml", ".run/Tests.run.xml", "ci/a.run.xml",
    ".kiro/hooks/a.kiro.hook", ".nvim.lua", ".exrc", ".dir-locals.el", ".gitpod.yml",
)  # fmt: skip
ORDINARY = (
    ".vscode/extensions.json", ".github/workflows/test.yml", ".github/CODEOWNERS", ".github/copilot-instructions.md",
    "src/hooks/a.json", "node_modules/x/.vscode/settings.json", "node_modules/x/.devcontainer/devcontainer.json",
    "main.py~", "main.py.orig", ".main.py.swp", ".history/src/main_20250102030405.py", "keys.yml.md", ".gitignore~",
    ".idea/misc.xml", ".run/server.pid", ".kiro/specs/a.md",
)  # fmt: skip
COPIES = (
    "{}~", "{}.~2~", "{}.bak", "{}.BAK", "{}.bak.1", "{}.bak~", "{}.orig", "{}.old", "{}.save", "{}.save.1", "{}.rej",
    "{}-backup-2025-01-02", "#{}#", ".#{}", ".{}.swp", ".{}.swo", ".{}.un~", ".{}.kate-swp", "{}___jb_old___",
)  # fmt: skip


@pytest.fixture
def denied(tmp_path):
    (project := tmp_path / "project").mkdir()

    def denied(names, access="read", **files):
        policy = write_policy(tmp_path, files={"write": [project], **files})
        rules = load(str(policy), installation()).files
        found = [name for name in names if decide_path(rules, f"{project}/{name}", access).denied]
        for name in found if access == "read" else ():  # or a listing would show it
            assert rules.hiding.suspects(name.split("/")) and rules.needing_own_decision(name.split("/")), name
        return found

    return denied


def test_what_an_editor_runs_by_itself_is_protected(denied):
    assert denied(RUN_BY_THEMSELVES, "write") == list(RUN_BY_THEMSELVES)
    assert denied(RUN_BY_THEMSELVES) == []
    assert denied(ORDINARY, "write", hide=["keys.yml"]) == []


@pytest.mark.parametrize("name", [".env", ".netrc", "id_rsa", "keys.yml", "shop.sqlite"])
def test_the_backups_of_a_hidden_file_are_hidden(denied, name):
    copies = [f"config/{form.format(name)}" for form in COPIES]
    assert denied(copies, hide=["/config/keys.yml", "*.sqlite"]) == copies
    assert denied([f"config/{form.format('open.yml')}" for form in COPIES], hide=["/config/keys.yml"]) == []


def test_so_are_copies_that_keep_the_extension_or_lie_in_a_history(denied):
    copies = [
        "config/keys.bak.yml", "config/keys - Copy.yml", "config/keys (copy).yml", "config/keys_LOCAL_123.yml",
        "config/.ipynb_checkpoints/keys-checkpoint.yml", ".history/config/keys_20250102030405.yml", ".netrc.swp",
        ".history/.env_20250102030405", ".history/.env_20250102030405.local", ".history/private/a_20250102030405.txt",
        "private.old/a.txt", ".ssh.bak/config", ".lh/.env.json", ".config/Code/User/History/1a/b2.yml",
    ]  # fmt: skip
    assert denied(copies, hide=["/config/keys.yml", "/private/"]) == copies
    assert denied(["other/keys.yml~", ".history/other/keys_20250102030405.yml"], hide=["/config/keys.yml"]) == []


def test_a_backup_is_shown_with_its_file_or_by_its_own_name(denied):
    assert denied([".netrc~", ".pgpass~"], **{"except": ["/.netrc"]}) == [".pgpass~"]
    assert denied([".netrc", ".netrc~"], **{"except": [".netrc~"]}) == [".netrc"]
    assert denied(["a.key.old", "b.key.old"], hide=["*.key", "!a.key.old"]) == ["b.key.old"]


def test_an_entry_of_a_backup_folder_is_decided_like_that_folder(denied):
    """Walks rely on this: they ask again only about names that a pattern could match."""
    shown = ["secrets.bak", "secrets.bak/key", "secrets.bak/deep/key", ".history/secrets.bak/key"]
    hidden = ["secrets.old/key", "secrets.old/public", "secrets.old/public/key", "secrets.bak/.env.bak"]
    assert denied(shown + hidden, hide=["secrets", "!secrets.bak", "!public"]) == hidden


@pytest.mark.parametrize(
    ("rules", "hidden", "shown"),
    [
        (["/secrets/", "*.key", "!pub.key"], [".history/secrets/pub.key"], [".history/pub.key"]),
        (["/conf/key.yml"], ["conf.bak/key.yml~", ".history/conf.bak/key.yml.old"], ["conf.bak/other.yml~"]),
        (["/conf/*.yml", "!/conf.bak/pub.yml"], ["conf.bak/key.yml"], ["conf.bak/pub.yml"]),
        (["conf/**", "!pub"], ["conf.bak/.history/pub"], ["conf.bak/pub"]),
    ],
)
def test_a_backup_is_compared_with_its_original_at_each_level(denied, rules, hidden, shown):
    assert denied(hidden + shown, hide=rules) == hidden


def test_an_opened_backup_folder_in_another_work_tree_keeps_its_hidden_file(tmp_path):
    policy = write_policy(tmp_path, files={"write": [tmp_path], "hide": ["/conf/key.yml", "!conf.bak"]})
    rules = replace(load(str(policy), installation()).files, twins={f"{tmp_path}/tree": (str(tmp_path),)})
    assert decide_path(rules, f"{tmp_path}/tree/conf.bak/key.yml", "read").denied
    assert not decide_path(rules, f"{tmp_path}/tree/conf.bak/other.yml", "read").denied


def test_what_is_in_a_hidden_folder_is_hidden_and_a_walk_notices_all_else(tmp_path):
    generator = random.Random(1)
    names = ["conf", "conf.bak", ".history", "key", "key~", "pub"]
    patterns = ["conf", "/conf/key", "conf/**", "key", "!conf.bak", "!*.bak", "!pub", "!key~", "!/conf.bak/key"]
    verdicts = set()
    for _ in range(25):
        policy = write_policy(tmp_path, files={"write": [tmp_path], "hide": generator.sample(patterns, 4)})
        rules = load(str(policy), installation()).files
        for *folders, name in itertools.product(names, repeat=3):
            folder = "/".join([str(tmp_path), *folders])
            is_folder_hidden = decide_path(rules, folder, "read", is_dir=True).denied
            verdicts.add(is_hidden := decide_path(rules, f"{folder}/{name}", "read").denied)
            assert is_hidden == is_folder_hidden or (is_hidden and rules.hiding.may_match(name)), (folder, name)
    assert verdicts == {True, False}


@pytest.mark.parametrize("more", [[], ["conf"]])
def test_opening_a_backup_folder_does_not_open_what_is_hidden_by_its_own_path(denied, more):
    hidden = ["conf.bak/db.yml", "conf.bak/keys/a"]
    rules = [*more, "conf/db.yml", "conf/keys/", "!*.bak"]
    assert denied(["conf.bak/readme", *hidden], hide=rules) == hidden


@pytest.mark.parametrize(
    "line",
    [
        "env: {GITHUB_TOKEN: abcdef}",
        '"env": {"GITHUB_TOKEN": "abcdef"}',
        "GH_PAT: abcdef",
        "PGPASSWORD: hunter2",
        "PGPASS: hunter2",
        "accessKey: abcdef",
        "AWS_SECRET_ACCESS_KEY: /K7MDENG/bPxRfiCY+abc",
        "GITHUB_TOKEN: -abcDEF",
        "AWS_SECRET_ACCESS_KEY:\n        abc/def",
        "API_KEY: >-\n        abcdef",
        "# GITHUB_TOKEN: abcdef",
        "headers: {Authorization: Bearer abcdef}",
        "X-Api-Key: 'abcdef'",
        "Cookie: id=abcdef",
        "ANYTHING: ghp_" + "aB1" * 12,
        "url: postgresql://me:hunter2@db.test/shop",
        "url: host=db.test password=hunter2",
        "url: https://mcp.test/sse?apiKey=abcdef",
        "DSN: https://0123456789abcdef01234567@errors.test/1",
        "command: [server, --api-key, abcdef]",
        "command: [server, --token=abcdef]",
        "command:\n  - --token\n  - abcdef",
    ],
)
def test_a_literal_credential_is_found(line):
    assert holds_credential(f"version: 1\n{line}\n".encode())


@pytest.mark.parametrize(
    "line",
    [
        "env: {GITHUB_TOKEN: '${GITHUB_TOKEN}', LOG_LEVEL: debug, TOKENIZERS_PARALLELISM: 'false'}",
        "Authorization: Bearer ${TOKEN}",
        "url: postgresql://me:${PASSWORD}@db.test/shop",
        "url: ssh://git@git.test:22/shop.git",
        "token_env: GITHUB_TOKEN",
        "GITHUB_TOKEN: YOUR_TOKEN_HERE",
        "env: {PROXY_BYPASS: shop.test, API_TOKEN: /run/secrets/token, TLS_KEY: /shop/tls/server.pem}",
        "ssh_key: ~/.ssh/deploy",
        "tls: {certificate: a.crt, key: a.key}",
        "token_sha256: " + "ab12" * 16,
        "tool_tokens: 200000",
        "GOOGLE_APPLICATION_CREDENTIALS: /etc/account.json",
        "servers:\n  auth:\n    command: [server]",
        "options: {--key: path, --token: text}",
        "flags: [--no-auth, --quiet]",
        "hide: [secrets/, token]  ",
        "# The token: ask the team for one.",
    ],
)
def test_a_reference_or_a_setting_is_no_credential(line):
    assert not holds_credential(f"version: 1\n{line}\n".encode())


def test_no_example_holds_one():
    examples = list((CHECKOUT / "policy/examples").iterdir())
    assert examples and [path.name for path in examples if holds_credential(path.read_bytes())] == []


@pytest.mark.parametrize(("value", "effect"), [("abcdef", "deny"), ("${HOME}", "allow")])
def test_the_policy_in_use_is_hidden_for_good_if_it_holds_one(tmp_path, value, effect):
    servers = {"hub": {"command": ["true"], "env": {"GITHUB_TOKEN": value}}}
    policy = write_policy(tmp_path, files={"write": [tmp_path], "except": ["*.yaml"]}, servers=servers)
    files = load(str(policy), installation()).files
    assert [decide_path(files, f"{policy}{ending}", "read").effect for ending in ("", "~")] == [effect] * 2
