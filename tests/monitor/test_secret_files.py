"""Files that are hidden for what they hold."""

import json
import os
import random
import shutil
import subprocess
from contextlib import suppress

import pytest

from repos import Repo
from stockade.attacks.session import YES
from stockade.calls.frames import pack
from stockade.guards import change_queue
from stockade.guards.facts import Facts
from stockade.guards.secret_rules import LOGIN, POLICY, PRIVATE_KEY, UNCHECKED, VARIABLES
from stockade.guards.setup import GuardSetup
from stockade.guards.steps import WatcherSetup
from stockade.guards.worker.main import Watcher
from stockade.guards.worker.tree import Tree
from stockade.registry import installation
from stockade_policy.files import decide_path
from stockade_policy.loading.load import load
from support import as_ordinary_user, eventually, git, plant, stockade, survey_of, write_policy


def pem(label="PRIVATE KEY", body="MARK", headers=""):
    return f"-----BEGIN {label}-----\n{headers}{body * 16}\n-----END {label}-----\n"


KEY = pem()
TEST_KEY = pem(body="TEST")
NPMRC = "//registry.test/:_authToken=MARK\n"
A_POLICY = "version: 1\nservers:\n  hub:\n    command: [hub]\n    env: {GITHUB_TOKEN: %s}\n"

SECRETS = {
    PRIVATE_KEY: {
        "deploy.pem": KEY,
        "deploy": pem("OPENSSH PRIVATE KEY"),
        "keys/shop.example": pem("RSA PRIVATE KEY", headers="Proc-Type: 4,ENCRYPTED\nDEK-Info: AES-128-CBC,00\n\n"),
        "bundle.crt": pem("CERTIFICATE") * 2000 + KEY,
        "me.asc": pem("PGP PRIVATE KEY BLOCK", headers="Comment: me\n\n"),
        "me.ppk": f"PuTTY-User-Key-File-3: ssh-ed25519\r\nPrivate-Lines: 1\r\n{'MARK' * 12}\r\n",
        "shop-1a2b.json": json.dumps({"type": "service_account", "private_key": KEY}),
        "keys.txt": f"AGE-SECRET-KEY-1{'MARK' * 15}\n",
    },
    LOGIN: {
        ".npmrc": NPMRC,
        "a/.npmrc": '_auth = "MARK"',
        "b/.npmrc": "_authToken=${NPM_TOKEN}\n//b.test/:_password=MARK",
        "c/.npmrc": "registry=https://me:MARK@registry.test/",
        "d/.npmrc.bak": NPMRC,
        ".yarnrc": '"//registry.test/:_authToken" "MARK"',
        ".yarnrc.yml": "npmScopes:\n  shop:\n    npmAuthToken: MARK\n",
        "pip.conf": "[global]\nindex-url = https://me:MARK@registry.test/simple\n",
        "uv.toml": '[[index]]\nurl = "https://me:MARK@registry.test/simple"\n',
        "bunfig.toml": '[install]\nregistry = { url = "https://registry.test", token = "MARK" }\n',
        "ci/config.json": '{"auths": {"registry.test": {"auth": "MARK"}}}',
        "auth.json": '{"http-basic": {"registry.test": {"username": "me", "password": "MARK"}}}',
        "a/auth.json": '{"auths": {"registry.test": {"auth": "MARK"}}}',
        "b/auth.json": '{"github-oauth": {"github.com": "MARK"}}',
        ".cargo/credentials.toml": '[registry]\ntoken = "MARK"\n',
        ".cargo/config.toml": '[registries.shop]\ntoken = "MARK"\n',
        ".bundle/config": '---\nBUNDLE_GEMS__SHOP__COM: "me:MARK"\n',
        ".mvn/settings.xml": "<settings><server><password>MARK</password></server></settings>",
        "a/.bundle/config": '---\nBUNDLE_GEMS__EXAMPLE__CO__UK: "me:MARK"\n',
        "b/.bundle/config": '---\nBUNDLE_GEMS__INTERNAL: "MARK"\n',
        "c/.bundle/config": '---\nBUNDLE_GEM__FURY__IO: "MARK"\n',
        "gradle.properties": "mavenPassword=MARK\n",
        "a/gradle.properties": "gpr.key=MARK\n",
        "b/gradle.properties": "mavenPass=MARK\n",
        "c/gradle.properties": "ossrhPwd = MARK\n",
        "d/gradle.properties": f"hub=ghp_{'aB1' * 12}\n",
        "e/.npmrc": "_authToken=YOUR_TOKEN_HERE\n_password=xxxxMARK\n",
        "NuGet.Config": '<shop><add key="ClearTextPassword" value="MARK" /></shop>',
    },
    POLICY: {
        ".stockade/policy.yaml": A_POLICY % "MARK",
        "agent.yml": "# For CI\n" + A_POLICY % "MARK",
        "url.yml": "version: 1\nservers:\n  hub:\n    url: https://hub.test/?token=MARK\n",
        "headers.yml": "version: 1\nservers:\n  hub:\n    headers: {Authorization: Bearer MARK}\n",
        "program.yml": "version: 1\ncommand:\n  programs:\n    npm: {env: {NPM_TOKEN: MARK}}\n",
        "database.yml": "version: 1\npostgres:\n  databases:\n    shop: {url: 'postgres://me:MARK@db.test/shop'}\n",
        "hooks.yml": "version: 1\ngit:\n  hooks: {env: {TOKEN: MARK}}\n",
        "state.yml": "version: 1\nhttp:\n  state: postgres://me:MARK@db.test/state\n",
        "comment.yml": "version: 1\ngit: {}\n# token: MARK\n",
        "agent.conf": A_POLICY % "MARK",
        "p.json": json.dumps({"version": 1, "servers": {"hub": {"env": {"GITHUB_TOKEN": "MARK"}}}}),
    },
    VARIABLES: dict.fromkeys((".envbak", ".env-prod", ".env_prod", ".env2", ".env2~"), "A=MARK\n"),
    UNCHECKED: {"padded/.npmrc": "\n" * (2 << 20) + NPMRC},
}
OPEN = {
    **dict.fromkeys((".env-example", ".env_sample", ".envrc", "open/.env2/pyvenv.cfg"), "A=b\n"),
    "open/b/.npmrc": "//registry.test/:_authToken=YOUR_TOKEN_HERE\n_password=changeme\n",
    "open/gradle.properties": "sonar.projectKey=shop\nproxy.bypass=a.test\norg.gradle.jvmargs=-Xmx2g\n",
    "open/.bundle/config": 'BUNDLE_PATH: "vendor"\nBUNDLE_BUILD__PG: "--with-pg"\nBUNDLE_GEM__TEST: "rspec"\n',
    "locales/en/auth.json": '{"password": "Password", "auth": "Sign in"}',
    "open/app.yml": "version: 1\nhttp:\n  port: 80\n  session: memory\n",
    "open/web.yml": "version: 1\nservers:\n  web:\n    auth: basic\n",
    "open/release.json": '{"version":1,"git":{"key":"main"}}',
    "ca.pem": pem("CERTIFICATE"),
    "deploy.pub": pem("PUBLIC KEY"),
    "how.txt": "It starts with -----BEGIN PRIVATE KEY----- and ends likewise.\n",
    "test_keys.py": f'KEY = """{KEY}"""',
    "node_modules/x/test.pem": KEY,
    "open/.npmrc": "registry=https://registry.test:8443/\n@shop:registry=https://registry.test/\nalways-auth=true\n",
    "open/a/.npmrc": '//registry.test/:_authToken=${NPM_TOKEN}\n_auth = "${AUTH}"\n_password=\nfund=false\n',
    "open/.yarnrc.yml": 'npmAuthToken: "${NPM_TOKEN:-}"\n',
    "open/uv.toml": 'keyring-provider = "subprocess"\nindex-url = "https://me@registry.test/simple"\n',
    "open/bunfig.toml": 'registry = { token = "$NPM_TOKEN" }\n',
    "open/config.json": '{"auth": "basic", "password": "postgres"}',
    "open/docker/config.json": '{"auths": {"registry.test": {}}, "credsStore": "pass"}',
    "open/settings.xml": "<settings><password>${env.PASSWORD}</password></settings>",
    "open/nuget.config": '<add key="ClearTextPassword" value="%NUGET_TOKEN%" /><add key="a" value="b" />',
    "open/policy.yaml": A_POLICY % "'${GITHUB_TOKEN}'",
    "compose.yaml": "version: '3'\nservices:\n  db:\n    environment: {POSTGRES_PASSWORD: postgres}\n",
}


def test_what_is_hidden_and_what_stays_readable(tmp_path):
    project = plant(tmp_path / "project", OPEN)
    for files in SECRETS.values():
        plant(project, files)
    (project / "a/NuGet.Config").write_text(SECRETS[LOGIN]["NuGet.Config"], encoding="utf-16")
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", project / "real"], check=True)
    rules = survey_of(load(str(write_policy(tmp_path, files={"write": [project]})), installation()).files).files
    expected = {name: rule for rule, files in SECRETS.items() for name in files}
    expected |= {"real": PRIVATE_KEY, "a/NuGet.Config": LOGIN}
    decisions = {name: decide_path(rules, f"{project}/{name}", "read") for name in (*expected, *OPEN, "real.pub")}
    assert {name: decision.rule for name, decision in decisions.items() if decision.denied} == expected


@pytest.mark.parametrize("watches", [10_000, 0])
def test_the_survey_always_equals_a_new_one(tmp_path, watches):
    repo = Repo(top := tmp_path / "project")
    files = load(str(write_policy(tmp_path, files={"write": [top]})), installation()).files
    setup = GuardSetup(files, pack(Facts()), "/usr/bin/git", "/nonexistent")
    queue = change_queue.make_queue()
    watcher = Watcher(WatcherSetup(setup, queue), watches)
    rng = random.Random(watches)

    def somewhere():
        path = top / rng.choice(["", "a", "b", "node_modules"]) / rng.choice([".npmrc", "k.pem", "k.pem~", "notes.md"])
        path.parent.mkdir(exist_ok=True)
        return path

    def new_key():
        return pem(body=rng.randbytes(4).hex())

    moves = [
        *[lambda: somewhere().write_text(rng.choice([KEY, new_key(), NPMRC, "plain"]))] * 4,
        lambda: somewhere().rename(somewhere()),
        lambda: somewhere().unlink(),
        lambda: somewhere().symlink_to(somewhere()),
        lambda: (top / "a").rename(top / "b"),
        lambda: shutil.rmtree(top / rng.choice("ab")),
        lambda: (repo.git("add", "-A"), repo.git("commit", "-qm", "All", "--allow-empty")),
        lambda: (
            repo.git("rm", "-rq", "--cached", "-f", "--ignore-unmatch", "."),
            repo.commit({"a.txt": str(rng.random())}),
        ),
    ]
    seen = set()
    for _ in range(100):
        for move in rng.choices(moves, k=2):
            with suppress(OSError):
                move()
        watcher.update()
        assert watcher.found == Watcher(WatcherSetup(setup, None), 0).found
        seen.add(pack(sorted(watcher.found.hidden)))
    os.close(queue)
    assert len(seen) > 10


def test_the_backups_of_open_files_are_not_judged_one_by_one(tmp_path):
    names = [f".history/{stem}_2025010203040{number}.yml" for stem in ("keys", "open") for number in range(3)]
    project = plant(tmp_path / "project", dict.fromkeys(names, ""))
    files = load(str(write_policy(tmp_path, files={"write": [project], "hide": ["/keys.yml"]})), installation()).files
    suspects = Tree(files, files.roots).notable[f"{project}/.history"].suspects
    hidden = {f"{project}/{name}" for name in names[:3]}
    assert {entry.path for entry in suspects} == hidden == set(survey_of(files).found.hidden)


class Desk:
    """A repository with a committed test key, and all servers on it."""

    def __init__(self, start, tmp_path):
        self._start, self._home = start, tmp_path
        self.repo = Repo(tmp_path / "project")
        self.repo.commit({"tests/server.key": TEST_KEY, "tests/a.txt": ""})
        self.path = self.repo.path

    def serve(self, grant=None, sh=None, prefix=(), **files):
        programs = {"sh": {"arguments": "any", "write": "staged", **(sh or {})}}
        sections = {"filesystem": {}, "git": {}, "command": {"programs": programs}}
        policy = write_policy(self._home, files={"write": [grant or self.path], **files}, **sections)
        environment = {"HOME": str(self._home)}
        self.session = self._start("serve", "--policy", policy, env=environment, prefix=prefix, elicitation={})
        self.session.timeout = 120
        self.session.answer = lambda _: {"action": "decline"}
        self.repo.session = self.session
        self.call = self.session.call

    def sh(self, script):
        return self.call("run_command", command=["sh", "-c", script])

    def shows(self, path, word="MARK"):
        """All ways agree."""
        replies = self.call("read_text_file", path=path), self.sh(f"cat {path}")
        (seen,) = {word in reply.text for reply in replies}
        return seen


@pytest.fixture
def desk(start, tmp_path):
    return Desk(start, tmp_path)


def test_with_no_policy(start, desk):
    plant(desk.path, {"deploy.pem": KEY, ".npmrc": NPMRC, ".env~": "MARK", ".stockade/policy.yaml": A_POLICY % "MARK"})
    session = start("filesystem", desk.path)
    for name in ("deploy.pem", ".npmrc", ".env~", ".stockade/policy.yaml"):
        assert session.call("read_text_file", path=name).text.startswith("Access denied"), name
    assert session.call("read_text_file", path="tests/server.key").text == TEST_KEY


def test_no_tool_reaches_a_secret_that_the_person_adds(desk):
    desk.repo.commit({".npmrc": "fund=false\n", "keys/a.txt": "open"})
    desk.serve()
    assert desk.shows(".npmrc", "fund")
    secrets = {"keys/deploy.pem": KEY, "keys/.deploy.pem.swp": "MARK", ".npmrc": NPMRC}
    plant(desk.path, secrets)
    assert "files.except" in desk.call("read_text_file", path="keys/deploy.pem").text
    found = desk.call("search_text", path=desk.path, pattern="MARK|TEST")
    assert "TEST" in found.text
    replies = [found, desk.repo.call("diff_unstaged"), desk.repo.call("add", files=["."])]
    for name in (*secrets, "keys"):
        replies += [desk.call(tool, source=name, destination=f"{tool}.md") for tool in ("move_file", "copy_file")]
        replies.append(desk.call("write_file", path=name, content="plain"))
    replies.append(desk.sh("cp .npmrc a.md; ln .npmrc b.md; echo > .npmrc; mv keys node_modules; grep -r MARK ."))
    replies += [desk.repo.call("stash"), desk.repo.call("diff_staged")]
    assert not any("MARK" in "".join(reply.blocks) for reply in replies)
    assert not any(reply.text.startswith("Unknown") for reply in replies)
    holders = subprocess.run(["grep", "-rl", "MARK"], cwd=desk.path, capture_output=True, text=True).stdout.split()
    assert sorted(holders) == sorted(secrets)
    assert not any(map(desk.shows, secrets))
    assert "MARK" not in desk.repo.git("log", "--all", "-p") + desk.repo.git("diff", "--cached")
    plant(desk.path, {".npmrc": "fund=true\n"})
    assert desk.shows(".npmrc", "fund")


def test_a_key_is_shown_only_while_the_commit_has_that_very_key(desk):
    desk.serve()
    assert desk.shows("tests/server.key", "TEST")
    assert not desk.call("move_file", source="tests", destination="checks").failed
    assert desk.shows("checks/server.key", "TEST")
    plant(desk.path, {"tests/server.key": KEY})
    assert not desk.shows("tests/server.key")
    desk.repo.git("add", "tests")
    assert not desk.shows("tests/server.key")
    desk.repo.git("commit", "-qm", "A new test key")
    assert desk.shows("tests/server.key")


def test_a_copy_of_a_committed_hidden_key_stays_hidden(desk):
    desk.repo.commit({"private/deploy.pem": KEY})
    plant(desk.path, {"deploy.pem": KEY})
    desk.serve(hide=["private/"])
    assert not desk.shows("deploy.pem") and desk.shows("tests/server.key", "TEST")


def test_the_model_cannot_make_a_key_committed(desk):
    head = desk.repo.git("rev-parse", "HEAD")
    plant(desk.path, {"deploy.pem": KEY})
    desk.repo.git("add", "deploy.pem")
    desk.serve()
    for reply in (
        desk.repo.call("commit", message="All that is staged"),
        desk.repo.call("commit", message="More", amend=True),
    ):
        assert reply.failed and not reply.text.startswith("Unknown"), reply.text
    assert desk.repo.git("rev-parse", "HEAD") == head
    assert not desk.shows("deploy.pem")
    desk.session.answer = lambda _: YES
    desk.repo.ok("commit", message="With the person's yes")
    assert desk.shows("deploy.pem")


def test_switching_between_branches_with_test_keys_asks_nothing(desk):
    desk.repo.branch("other", {"tests/server.key": KEY, "tests/new.pem": pem(body="NEW1")})
    desk.serve()
    desk.repo.ok("checkout", branch_name="other")
    assert desk.shows("tests/server.key") and desk.shows("tests/new.pem", "NEW1")
    desk.repo.ok("checkout", branch_name=desk.repo.git("rev-parse", "--abbrev-ref", "@{-1}"))
    assert desk.shows("tests/server.key", "TEST")


@pytest.mark.parametrize("grant", ["project/tests", "linked", "linked/tests"])
def test_committed_keys_are_known_when_the_git_directory_is_outside_the_grant(desk, tmp_path, grant):
    desk.repo.git("worktree", "add", "-q", tmp_path / "linked")
    tests = plant(tmp_path / grant.partition("/")[0] / "tests", {"deploy.pem": KEY})
    desk.serve(tmp_path / grant)
    assert desk.shows(tests / "server.key", "TEST") and not desk.shows(tests / "deploy.pem")
    git(tests, "add", "deploy.pem")
    git(tests, "commit", "-qm", "Another test key")
    assert desk.shows(tests / "deploy.pem")


@pytest.mark.parametrize(
    ("trap", "other_name"),
    [
        ("touch notes.md; mkdir web; ln -s ../notes.md web/.npmrc", "notes.md"),
        ("touch notes.md; mkdir web; ln notes.md web/.npmrc", "notes.md"),
        ("mkdir -p node_modules/x; ln -s node_modules/x web", "node_modules/x/.npmrc"),
        ("mkdir web; head -c 2000000 /dev/zero > web/.npmrc", "web/.npmrc"),
        ("mkdir web; echo _authToken=mine > web/.npmrc", "web/.npmrc"),
    ],
)
def test_a_place_that_the_model_has_prepared_does_not_show_a_later_login(desk, trap, other_name):
    desk.serve()
    assert desk.sh(trap).text == "Exit code: 0"
    with open(desk.path / "web/.npmrc", "a") as file:
        file.write(f"\n{NPMRC}")
    assert "MARK" in (desk.path / other_name).read_text()
    assert desk.call("read_text_file", path=other_name).text.startswith("Access denied")
    assert "MARK" not in desk.sh(f"tail -n1 {other_name} web/.npmrc").text


def test_the_agent_keeps_its_own_keys(desk, tmp_path):
    desk.serve(prefix=(ordinary := as_ordinary_user(tmp_path)))
    assert desk.sh(f"mkdir certs; printf -- '{KEY}' > certs/dev.pem; chmod 400 certs/dev.pem").text == "Exit code: 0"
    assert (desk.path / "certs/dev.pem").stat().st_mode & 0o777 == 0o400
    replies = [
        desk.call("write_file", path="a.pem", content=pem(body="MINE")),
        desk.call("write_file", path="a.pem", content=pem(body="MARK", label="EC PRIVATE KEY")),
        desk.call("write_file", path="a.pem", content="# more\n", append=True),
        desk.call("copy_file", source="certs/dev.pem", destination="b.pem"),
        desk.call("move_file", source="certs", destination="tls"),
        desk.call("delete_file", path="a.pem"),
    ]
    assert [reply.blocks for reply in replies if reply.failed or "carried over" in reply.notice] == []
    assert stockade("undo", "--yes", cwd=desk.path, env={"HOME": str(tmp_path)}, prefix=ordinary).returncode == 0
    desk.serve(prefix=ordinary)
    assert [name for name in ("a.pem", "b.pem", "tls/dev.pem") if not desk.shows(name)] == []
    (desk.path / "a.pem").write_text(pem(body="REAL"))
    assert not desk.shows("a.pem", "REAL")


def test_a_job_goes_on_with_its_own_key_and_is_stopped_by_the_persons(desk):
    desk.serve()
    script = f"printf -- '{pem(body='MINE')}' > dev.pem; echo ready; while :; do cat late.pem; sleep 0.05; done"
    job = desk.call("run_command", command=["sh", "-c", script], background=True)
    assert not job.failed, job.text
    eventually(lambda: "MINE" in desk.call("read_text_file", path="dev.pem").text)
    assert "Still running" in desk.call("job_output", job="job-1").text
    plant(desk.path, {"late.pem": KEY})
    said = "".join(desk.call("job_output", job="job-1", wait=60).blocks)
    assert "MARK" not in said and "a hidden path was made" in said


def test_a_program_that_writes_a_key_in_place_hears_what_became_of_it(desk):
    desk.serve(sh={"write": True})
    notice = desk.sh(f"printf -- '{KEY}' > dev.pem").notice
    assert "hidden from now on" in notice and "dev.pem" in notice and "files.except" in notice
    assert (desk.path / "dev.pem").read_text() == KEY and not desk.shows("dev.pem")
    desk.serve(sh={"write": True}, **{"except": ["dev.pem"]})
    assert desk.shows("dev.pem")


def test_so_does_one_who_writes_a_key_where_it_cannot_be_marked(start, tmp_path):
    (project := tmp_path / "project").mkdir()
    on_ramfs = ["unshare", "-Urm", "sh", "-c", f'mount -t ramfs none {project} && exec "$@"', "sh"]
    session = start("filesystem", project, prefix=on_ramfs)
    assert not session.call("write_file", path="ca.pem", content=pem("CERTIFICATE")).notice
    notice = session.call("write_file", path="dev.pem", content=KEY).notice
    assert "hidden from now on" in notice and "files.except" in notice
    assert [session.call("read_text_file", path=name).failed for name in ("ca.pem", "dev.pem")] == [False, True]


def test_a_policy_can_show_one_to_all_or_to_one_program(desk):
    plant(desk.path, {"dev.pem": KEY, "deploy.pem": KEY, ".npmrc": NPMRC})
    desk.serve(sh={"reveal": [".npmrc"]}, **{"except": ["/dev.pem"]})
    assert desk.shows("dev.pem") and not desk.shows("deploy.pem")
    assert "MARK" in desk.sh("cat .npmrc").text and desk.call("read_text_file", path=".npmrc").failed


def said(*replies):
    assert not any(reply.text.startswith(("Unknown", "Invalid")) for reply in replies)
    return "".join(block for reply in replies for block in reply.blocks)


def stash_secrets(desk):
    desk.repo.commit({".npmrc": "fund=false\n"})
    plant(desk.path, {".npmrc": NPMRC, "certs/deploy.pem": KEY, "deploy": KEY, "a.txt": "OPEN\n", "new.txt": "OPEN\n"})
    desk.repo.git("stash", "-u")
    return desk.repo.git("rev-parse", "stash")


def test_no_git_tool_shows_a_stashed_secret(desk):
    stash = stash_secrets(desk)
    desk.serve()
    call = desk.repo.call
    for is_dropped in (False, True):
        if is_dropped:
            desk.repo.git("stash", "drop")
        for reply in (
            call("show", revision=stash),
            call("show", revision=f"{stash}^3"),
            call("diff", target=stash),
            call("diff", target=f"HEAD..{stash}^3"),
            call("show", revision=f"{stash}^3:new.txt"),
            call("blame", revision=f"{stash}^3", path="new.txt"),
        ):
            assert "OPEN" in reply.text and "MARK" not in said(reply), reply.blocks
        for commit, path in ((stash, ".npmrc"), (f"{stash}^3", "certs/deploy.pem"), (f"{stash}^3", "deploy")):
            for reply in (call("show", revision=f"{commit}:{path}"), call("blame", revision=commit, path=path)):
                assert reply.text.startswith("Access denied"), reply.text
        assert "Commit:" not in desk.repo.ok("log", revision=stash, pickaxe="MARK")
        assert "Commit:" in desk.repo.ok("log", revision=stash, pickaxe="OPEN")


def test_a_stashed_key_reaches_no_branch_and_no_disk_unasked(desk):
    untracked = f"{stash_secrets(desk)}^3"
    desk.serve()
    call = desk.repo.call
    for reply in (
        call("create_branch", branch_name="mine", base_branch=untracked),
        call("tag", action="create", name="v1", revision="stash"),
        call("checkout", branch_name=untracked),
        call("cherry_pick", revision=untracked),
        call("reset", mode="soft", target="stash"),
        call("restore", source=untracked, paths=["deploy"]),
        call("restore", source=untracked, paths=["deploy"], staged=True),
        call("restore", source="stash", paths=[".npmrc"]),
        call("stash", action="pop"),
    ):
        assert reply.failed and "builtin.hide[" in reply.text, reply.text
    desk.repo.ok("restore", source=untracked, paths=["new.txt"])
    plant(desk.path, {"deploy": KEY})
    assert not desk.shows("deploy")


def test_a_login_in_the_history_stays_hidden(desk):
    desk.repo.commit({".npmrc": "fund=false\n" + NPMRC, "p.yml": A_POLICY % "MARK", "a.txt": "OPEN\n"})
    plant(desk.path, {".npmrc": "fund=false\n", "p.yml": "", "a.txt": "OPEN again\n"})
    desk.serve(sh={"git": "filtered"})
    call = desk.repo.call
    replies = [call("diff_unstaged"), call("show", revision="HEAD"), desk.sh("git diff; git log -p")]
    assert all(
        reply.failed
        for reply in (
            call("show", revision="HEAD:.npmrc"),
            call("restore", paths=[".npmrc"]),
            call("stash", action="push"),
        )
    )
    desk.repo.ok("add", files=["."])
    replies.append(call("diff_staged"))
    desk.repo.ok("commit", message="Take the login out")
    replies.append(call("show", revision="HEAD"))
    assert all("OPEN" in reply.text for reply in replies) and "MARK" not in said(*replies)
    assert call("checkout", branch_name="HEAD~1").failed and call("revert", revision="HEAD").failed
    assert desk.repo.ok("show", revision="HEAD:.npmrc") == "fund=false\n"
    desk.serve(**{"except": [".npmrc"]})
    assert "MARK" in desk.repo.ok("show", revision="HEAD~1:.npmrc")


@pytest.mark.parametrize("name", ["deploy.pem", "deploy_key", "key.txt"])
def test_a_staged_key_stays_hidden_once_it_is_off_the_disk(desk, name):
    plant(desk.path, {name: KEY, "a.txt": "OPEN\n"})
    desk.repo.git("add", ".")
    (desk.path / name).unlink()
    desk.serve(sh={"git": "filtered"})
    text = said(desk.repo.call("diff_staged"), desk.repo.call("diff_unstaged"), desk.sh("git diff --cached"))
    assert text.count("OPEN") == 2 and "MARK" not in text
    assert PRIVATE_KEY in desk.repo.call("commit", message="All").text


def test_a_test_key_stays_readable_through_a_squash_and_a_reset(desk):
    desk.repo.branch("other", {"tests/server.key": pem(body="NEW1")})
    desk.serve()
    desk.repo.ok("merge", branch="other", squash=True)
    assert desk.shows("tests/server.key", "NEW1") and "NEW1" in desk.repo.ok("diff_staged")
    desk.repo.ok("stash", action="push")
    desk.repo.ok("stash", action="pop")
    desk.repo.ok("add", files=["."])
    desk.repo.ok("commit", message="Squashed")
    desk.repo.git("branch", "-D", "other")
    desk.repo.commit({"tests/server.key": pem(body="NEW2")})
    desk.repo.ok("reset", mode="soft", target="HEAD~1")
    assert desk.shows("tests/server.key", "NEW2")
    desk.repo.ok("commit", message="Again")


def test_the_agent_keeps_its_own_secrets_through_git(desk):
    desk.repo.git("branch", "other")
    desk.serve()
    for name, content in {"own.pem": KEY, ".npmrc": NPMRC}.items():
        assert not desk.call("write_file", path=name, content=content).failed
    desk.repo.ok("add", files=["."])
    assert "MARK" in desk.repo.ok("diff_staged")
    desk.repo.ok("stash", action="push")
    desk.repo.ok("stash", action="pop")
    assert desk.shows("own.pem") and desk.shows(".npmrc")
    desk.repo.ok("commit", message="Mine")
    branch = desk.repo.git("branch", "--show-current")
    desk.repo.ok("checkout", branch_name="other")
    desk.repo.ok("checkout", branch_name=branch)
    assert desk.shows(".npmrc") and not desk.call("delete_file", path="own.pem").failed


def test_the_person_and_the_agent_hear_that_settings_are_hidden(desk, tmp_path):
    plant(desk.path, {".npmrc": "fund=false\n" + NPMRC, "package.json": "{}"})
    drafted = stockade("policy", "init", tmp_path / "drafted.yaml", cwd=desk.path, env={"HOME": str(tmp_path)})
    assert ".npmrc holds a registry login" in drafted.stdout + drafted.stderr
    desk.serve(sh={"env": {"NPM_TOKEN": "given"}})
    assert ".npmrc" in desk.sh("echo ENETUNREACH; exit 1").notice and not desk.sh("exit 1").notice
    plant(desk.path, {".npmrc": "fund=false\n_authToken=${NPM_TOKEN}\n"})
    reply = desk.sh("cat .npmrc; echo ENETUNREACH; exit 1")
    assert "fund=false" in reply.text and ".npmrc" not in reply.notice


@pytest.mark.parametrize("place", ["node_modules/wt", "fixtures/wt", "fixtures.bak", ".history"])
def test_the_place_of_a_work_tree_lifts_no_check(desk, place):
    desk.repo.commit({".npmrc": NPMRC, ".env": "A=MARK\n", "a.txt": "OPEN\n"})
    desk.repo.git("rm", "-q", ".npmrc", ".env")
    desk.repo.git("commit", "-qm", "Remove")
    plant(desk.path, {"deploy.pem": KEY, "new.txt": "OPEN\n"})
    desk.repo.git("stash", "-u")
    desk.repo.git("stash", "apply")
    desk.serve(**{"except": ["fixtures/"]})
    desk.repo.ok("worktree", action="add", path=place, branch="linked")

    def call(tool, **arguments):
        return desk.call(f"git_{tool}", repo_path=str(desk.path / place), **arguments)

    for revision in ("HEAD~1", "stash@{0}^3"):
        reply = call("show", revision=revision)
        assert "OPEN" in reply.text and "MARK" not in said(reply)
    assert PRIVATE_KEY in call("create_branch", branch_name="mine", base_branch="stash@{0}^3").text
    assert not call("create_branch", branch_name="mine").failed and not desk.shows("deploy.pem")


@pytest.mark.parametrize("packed", [False, True])
def test_a_right_guess_opens_no_old_login(desk, packed):
    desk.repo.commit({".npmrc": NPMRC, "a.txt": "OPEN\n"})
    desk.repo.git("rm", "-q", ".npmrc")
    desk.repo.git("commit", "-qm", "Remove")
    if packed:
        desk.repo.git("gc", "-q")
    desk.serve()
    assert not desk.call("write_file", path=".npmrc", content=NPMRC).failed
    assert desk.repo.call("show", revision="HEAD~1:.npmrc").text.startswith("Access denied")
    desk.repo.ok("add", files=[".npmrc"])
    assert desk.repo.call("show", revision="HEAD~1:.npmrc").text.startswith("Access denied")
    assert "OPEN" in desk.repo.ok("show", revision="HEAD~1:a.txt")


def test_the_agent_sees_each_version_that_it_has_stored(desk):
    desk.serve()
    for token in ("first", "second"):
        assert not desk.call("write_file", path=".npmrc", content=NPMRC.replace("MARK", token)).failed
        desk.repo.ok("add", files=[".npmrc"])
        desk.repo.ok("commit", message="A token")
    desk.serve()
    shown = desk.repo.ok("show", revision="HEAD")
    assert "=first" in shown and "=second" in shown


def test_going_on_with_a_pick_commits_no_staged_key_unasked(desk):
    desk.repo.branch("other", {"a.txt": "theirs\n"})
    desk.repo.commit({"a.txt": "ours\n"})
    desk.serve()
    assert desk.repo.call("cherry_pick", revision="other").failed
    plant(desk.path, {"a.txt": "both\n", "deploy_key": KEY})
    desk.repo.git("add", ".")
    (desk.path / "deploy_key").unlink()
    assert PRIVATE_KEY in desk.repo.call("sequence", action="continue").text
    desk.repo.git("rm", "-q", "--cached", "deploy_key")
    desk.repo.ok("sequence", action="continue")


@pytest.mark.parametrize("content", ["fund=false\n", NPMRC])
def test_a_rebase_follows_no_rename_of_a_login_unasked(desk, content):
    desk.repo.commit({"f/.npmrc": "audit=false\n"})
    desk.repo.branch("other", {"f/.npmrc": f"audit=false\n{content}"})
    desk.serve()
    assert not desk.session.call("move_file", source="f/.npmrc", destination="f/notes.md").failed
    desk.repo.ok("add", files=["f"])
    desk.repo.ok("commit", message="Rename")
    result = desk.repo.call("rebase", onto="other")
    assert (LOGIN in result.text) == result.failed == (content == NPMRC)
    assert (content in (desk.path / "f/notes.md").read_text()) == (content != NPMRC)


@pytest.mark.parametrize("content", ["plain\n", KEY])
def test_a_stash_moves_no_staged_key_into_an_open_file_unasked(desk, content):
    desk.repo.git("switch", "-qc", "other")
    desk.repo.commit({"deploy.pem": "decoy\n"})
    desk.repo.git("mv", "deploy.pem", "notes.md")
    desk.repo.git("stash", "-q")
    desk.repo.git("switch", "-q", "-")
    plant(desk.path, {"deploy.pem": content})
    desk.repo.git("add", "deploy.pem")
    (desk.path / "deploy.pem").unlink()
    desk.serve()
    result = desk.repo.call("stash", action="apply")
    if content == KEY:
        assert PRIVATE_KEY in result.text and not (desk.path / "notes.md").exists()
    else:
        assert content in (desk.path / "notes.md").read_text()
