import asyncio
import os
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from repos import Repo, agent, keygen
from stockade.calls.requests import Sign
from stockade.calls.tool import Failure
from stockade.git.job import MAX_SIGNED_BYTES, Signing
from stockade.git.signing import program
from stockade.guards.facts import Facts
from stockade.guards.git_inputs import Setting
from stockade.registry import installation
from stockade_policy.loading.load import load
from support import connect, plant, tree_of, write_policy

COMMIT = b"tree %b\nauthor A <a@b> 1 +0000\ncommitter A <a@b> 1 +0000\n\nWords\n" % (b"0" * 40)


@pytest.fixture(scope="module")
def gnupg():
    """The person's ~/.gnupg, with keys for Other, Local and Locked. The agent's socket needs a short path."""
    with tempfile.TemporaryDirectory() as home:
        env = os.environ | {"HOME": home}
        folder = Path(home, ".gnupg")
        folder.mkdir(0o700)
        plant(folder, {"gpg-agent.conf": "s2k-count 65536\n"})
        for name, passphrase in (("Other", ""), ("Local", ""), ("Locked", "words")):
            words = ["--batch", "--pinentry-mode=loopback", "--passphrase", passphrase, "--quick-generate-key"]
            identity = f"{name} <{name.lower()}@example.invalid>"
            subprocess.run(["gpg", *words, identity, "ed25519"], env=env, check=True, capture_output=True)
        subprocess.run(["gpgconf", "--kill", "gpg-agent"], env=env, check=True)  # the first signature starts it
        yield folder
        subprocess.run(["gpgconf", "--kill", "gpg-agent"], env=env, check=True)


@pytest.fixture(scope="module")
def served(gnupg, tmp_path_factory):
    root = tmp_path_factory.mktemp("signing")
    (root / "work").mkdir()
    public = keygen(root / "keys/plain")
    plant(root, {"signers": f"local@example.invalid {public}"})
    policy = write_policy(
        root, files={"write": ["work"]}, git={"filters": ["probe"], "remotes": [{"url": "remotes/*"}]}
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(gnupg.parent))
        for name in ("DISPLAY", "WAYLAND_DISPLAY", "GNUPGHOME", "DBUS_SESSION_BUS_ADDRESS"):
            patch.delenv(name, raising=False)
        with connect("git", "--policy", policy) as session:
            yield root, session


class Signed(Repo):
    def configure(self, text):
        (Path.home() / ".gitconfig").write_text(f"[commit]\ngpgsign\n{text}\n")

    def attempt(self):
        self.write({"a.txt": os.urandom(4).hex()})
        self.git("add", "a.txt")
        return self.call("commit", message="Signed")

    def verifying(self, *words):
        allowed = ("-c", f"gpg.ssh.allowedSignersFile={self.root}/signers", "-c", "gpg.ssh.program=ssh-keygen")
        return self.git(*allowed, "-c", "gpg.program=gpg", *words)

    def signer(self, *commits):
        """Of HEAD. Git must accept its signature, and those of the commits."""
        self.verifying("verify-commit", "HEAD", *commits)
        return self.verifying("log", "-1", "--format=%GS")

    def state(self):
        return self.git("for-each-ref"), self.git("rev-parse", "HEAD"), self.git("status"), tree_of(self.path)

    def signs(self):
        result = self.attempt()
        assert not result.failed, result.text
        return self.signer()

    def refusal(self):
        head = self.git("rev-parse", "HEAD")
        result = self.attempt()
        assert result.failed and self.git("rev-parse", "HEAD") == head
        return result.text


@pytest.fixture
def repo(served, tmp_path):
    root, session = served
    (Path.home() / ".gitconfig").write_text("")
    repo = Signed(root / "work" / tmp_path.name, session)
    repo.root = root
    repo.with_ssh = f"[gpg]\nformat = ssh\n[user]\nsigningkey = {root}/keys/plain\n"
    return repo


def ask_signer(policy, how, payload=COMMIT, settings=()):
    """As a worker would. This is much quicker than a call."""
    signer = program.Signer(policy, list(settings), how, Facts())
    try:
        return SimpleNamespace(data=asyncio.run(signer.answer(Sign(payload))), problem="")
    except Failure as failure:
        return SimpleNamespace(data=b"", problem=str(failure))


@pytest.fixture
def policy(served):
    root, _ = served
    return load(str(root / "policy.yaml"), installation())


def by_gpg(key):
    return Signing(("commit.gpgsign",), "openpgp", key)


def by_ssh(key, public=""):
    return Signing(("commit.gpgsign",), "ssh", str(key), public)


def script(path, body):
    plant(path.parent, {path.name: f"#!/bin/sh\n{body}\n"})
    path.chmod(0o755)
    return path


def test_gpg_takes_the_key_that_git_would(repo, policy):
    repo.configure("")
    assert repo.signs() == "Local <local@example.invalid>"
    plant(Path.home(), {"office": "[user]\nsigningkey = other@example.invalid\n"})
    repo.configure(f'[includeIf "gitdir:{repo.path}/"]\npath = office')
    assert repo.signs() == "Other <other@example.invalid>"
    assert "pinentry" in ask_signer(policy, by_gpg("locked@example.invalid")).problem
    assert "No secret key" in ask_signer(policy, by_gpg("nobody@example.invalid")).problem


def test_every_commit_and_tag_is_signed_with_an_ssh_key_file(repo):
    repo.branch("picked", {"picked": "text"})
    repo.branch("clash", {"a.txt": "theirs\n"})
    repo.git("switch", "-qc", "work")
    repo.commit({"theirs": "text"})
    repo.publish(repo.root / "remotes" / repo.path.name)
    repo.git("reset", "-q", "--hard", "HEAD~")
    repo.commit({"a.txt": "ours\n"})
    repo.configure(repo.with_ssh)
    steps = [
        ("pull", {"rebase": True}),
        ("cherry_pick", {"revision": "picked"}),
        ("revert", {"revision": "HEAD"}),
        ("commit", {"amend": True, "message": "Other words"}),
    ]
    for tool, arguments in steps:
        head = repo.git("rev-parse", "HEAD")
        repo.ok(tool, **arguments)
        assert repo.signer() == "local@example.invalid" and repo.git("rev-parse", "HEAD") != head, tool
    assert "conflicts" in repo.call("rebase", onto="clash").text
    repo.write({"a.txt": "both\n"})
    repo.git("add", "a.txt")
    stopped = repo.state()
    repo.configure(f"{repo.with_ssh}signingkey = {repo.root}/keys/missing")
    assert "ssh-keygen failed" in repo.call("sequence", action="continue").text and repo.state() == stopped
    repo.configure(repo.with_ssh)
    repo.ok("sequence", action="continue")
    replayed = repo.git("rev-list", "clash..").split()
    assert len(replayed) == 4 and repo.signer(*replayed)
    repo.ok("tag", action="create", name="v0", message="Words")
    assert "SIGNATURE" not in repo.git("cat-file", "tag", "v0")
    for number, switch in enumerate(("gpgSign", "forceSignAnnotated"), 1):
        repo.configure(f"{repo.with_ssh}[tag]\n{switch}")
        repo.ok("tag", action="create", name=f"v{number}", message="Words")
        repo.verifying("verify-tag", f"v{number}")


def test_a_failed_signature_takes_the_whole_call_back(repo, tmp_path):
    repo.branch("side", {"side": "text"})
    repo.git("switch", "-qc", "work")
    repo.commit({"first": "text"})
    repo.commit({"second": "text"})
    once = script(tmp_path / "once", f'mkdir {tmp_path}/used && exec ssh-keygen "$@"')
    repo.configure(f'{repo.with_ssh}[gpg "ssh"]\nprogram = {once}')
    before = repo.state()
    for tool, name in (("rebase", "onto"), ("cherry_pick", "revision"), ("merge", "branch")):
        said = repo.call(tool, **{name: "side"}).text
        assert "the branch is as it was" in said and "File exists" in said and repo.state() == before, tool
    assert (tmp_path / "used").exists() and "rebase" not in repo.git("reflog")  # its first commit had been signed


def test_an_ssh_key_that_the_model_could_write_is_refused(repo, policy):
    repo.configure(repo.with_ssh)
    keygen(repo.path / "key")
    repo.git("config", "user.signingkey", "key")
    assert "lies in a write grant" in repo.refusal()
    (repo.path / "key.pub").unlink()
    (repo.root / "keys/link").symlink_to(repo.path / "key")
    assert "lies in a write grant" in ask_signer(policy, by_ssh(repo.root / "keys/link")).problem


def test_an_ssh_key_with_a_passphrase_needs_the_agent(repo, policy, start, tmp_path, monkeypatch):
    key = tmp_path / "key"
    plant(tmp_path, {"key": (repo.root / "keys/plain").read_text()})
    public = (repo.root / "keys/plain.pub").read_text().strip()
    plant(tmp_path, {"key.pub": public})
    repo.write({"team.pub": public})
    key.chmod(0o600)
    with agent(tmp_path, key) as env:
        subprocess.run(["ssh-keygen", "-qp", "-a1", "-N", "words", "-f", key], check=True, capture_output=True)
        assert "ssh-add" in ask_signer(policy, by_ssh(key)).problem
        monkeypatch.setenv("SSH_AUTH_SOCK", env["SSH_AUTH_SOCK"])
        assert ask_signer(policy, by_ssh(key)).data
        assert ask_signer(policy, by_ssh(""), settings=[Setting("gpg.ssh.defaultkeycommand", "ssh-add -L")]).data
        repo.configure("[gpg]\nformat = ssh\n[user]\nsigningkey = team.pub")
        repo.session = start("git", "-r", repo.path)
        assert repo.signs() == "local@example.invalid"


def test_the_program_is_the_persons_own(repo, policy, tmp_path):
    """Like 1Password's, it is given a public key and keeps the private one to itself."""
    body = f'for last; do :; done; exec ssh-keygen -Y sign -n git -f {repo.root}/keys/plain "$last"'
    public = (repo.root / "keys/plain.pub").read_text().strip()
    settings = f'[gpg]\nformat = ssh\n[user]\nsigningkey = key::{public}\n[gpg "ssh"]\n'
    repo.configure(f"{settings}program = {script(tmp_path / 'vault/sign', body)}")
    assert repo.signs() == "local@example.invalid"
    theirs = script(repo.path / "sign", f"touch {tmp_path}/ran; {body}")
    for spelling in (str(theirs), "./sign"):
        answer = ask_signer(policy, by_ssh("key", public), settings=[Setting("gpg.ssh.program", spelling)])
        assert "write grant" in answer.problem
    repo.configure(settings)
    repo.git("config", "gpg.ssh.program", theirs)
    assert "only from the user's global" in repo.refusal()
    assert not (tmp_path / "ran").exists()


def test_gnupg_reads_nothing_that_the_model_can_write(policy, gnupg, monkeypatch):
    work = Path(policy.writable[0])
    how = by_gpg("local@example.invalid")
    try:
        (gnupg / "gpg.conf").write_text(f"agent-program {work}/agent\n")
        assert "which gpg.conf names" in ask_signer(policy, how).problem
    finally:
        (gnupg / "gpg.conf").unlink()
    assert ask_signer(policy, how).data
    monkeypatch.setenv("GNUPGHOME", str(work / "keys"))
    assert "keys leads into a write grant" in ask_signer(policy, how).problem and not (work / "keys").exists()


def test_a_filter_sees_no_key_while_a_merge_is_signed(repo, gnupg):
    repo.commit({".gitattributes": "seen filter=probe\n"})
    repo.branch("side", {"seen": "text"})
    repo.commit({"ours": "text"})
    paths = f"{repo.path}/a.txt {repo.root}/keys/plain {gnupg}"
    repo.configure(f'{repo.with_ssh}[filter "probe"]\nclean = cat\nsmudge = "ls -d {paths} 2>/dev/null; true"')
    repo.ok("merge", branch="side")
    assert repo.signer() and (repo.path / "seen").read_text() == f"{repo.path}/a.txt\n"


@pytest.mark.parametrize(
    ("keys", "folder", "reader"),
    [
        ({"files": {"read": ["home"]}}, "keys", "files.read"),
        ({"files": {"read": ["home"]}}, ".ssh", ""),
        ({"files": {"read": ["home"], "hide": ["keys/"]}}, "keys", ""),
        ({"files": {"read": ["home"], "except": [".ssh/"]}}, ".ssh", "files.read"),
        ({"files": {"read": ["home"]}, "command": {"programs": {"cat": {"reveal": [".ssh/"]}}}}, ".ssh", "[cat]"),
        ({"command": {"programs": {"cat": {"read": ["home"]}}}}, "keys", "[cat]"),
        ({"command": {"programs": {"cat": {"read": ["home"]}}}}, "a/b/.ssh", "[cat]"),
        ({"git": {"hooks": {"run": True, "read": ["home"]}}}, "keys", "git.hooks"),
        ({"servers": {"other": {"command": ["cat"], "read": ["home"], "tools": ["*"]}}}, "keys", "servers.other"),
    ],
)
def test_a_key_that_the_model_can_read_is_refused(tmp_path, keys, folder, reader):
    keygen(key := tmp_path / "home" / folder / "sign")
    policy = load(str(write_policy(tmp_path, **keys)), installation())
    answer = ask_signer(policy, by_ssh(f"{key}.pub"))
    if reader:
        assert not answer.data and "can read the private key" in answer.problem and reader in answer.problem
    else:
        assert answer.data, answer.problem


def test_gnupg_keys_that_the_model_can_read_are_refused(served, gnupg, tmp_path):
    files = {"read": [gnupg.parent]}
    for more, signs in (({}, True), ({"except": [".gnupg/"]}, False)):
        policy = load(str(write_policy(tmp_path, files=files | more)), installation())
        answer = ask_signer(policy, by_gpg("local@example.invalid"))
        assert bool(answer.data) == signs and ("can read the private key" in answer.problem) != signs


def test_a_key_that_signs_is_closed_to_the_tools_and_to_hooks(repo, start, tmp_path):
    """Though they may read the folder above it."""
    home = plant(tmp_path / "home", {"a/.ssh/sign": (repo.root / "keys/plain").read_text(), "a/open": "in sight"})
    key, open_file = home / "a/.ssh/sign", home / "a/open"
    key.chmod(0o600)
    repo.configure(f"[gpg]\nformat = ssh\n[user]\nsigningkey = {key}")
    script(repo.path / ".git/hooks/pre-commit", f"cat {open_file} {key} >seen; true")
    keys = {"filesystem": {}, "command": {"programs": {"cat": {"arguments": "text", "read": ["home"]}}}}
    hooks = {"run": True, "read": ["home"]}
    policy = write_policy(tmp_path, files={"write": [repo.path]}, git={"hooks": hooks}, **keys)
    repo.session = session = start("serve", "--policy", policy)
    assert repo.signs() and (repo.path / "seen").read_text() == "in sight"
    said = session.call("run_command", command=["cat", str(open_file), str(key)]).text
    assert "in sight" in said and "PRIVATE" not in said + session.call("read_text_file", path=key).text


def test_what_the_monitor_signs(served, policy, tmp_path, monkeypatch):
    root, _ = served

    def answer(payload, *settings):
        return ask_signer(policy, Signing(("tag.gpgsign",), "ssh", f"{root}/keys/plain"), payload, settings)

    tag = b"object %b\ntype commit\ntag v1\ntagger A <a@b> 1 +0000\n\nWords\n" % (b"0" * 40)
    assert all(answer(payload).data.startswith(b"-----BEGIN SSH SIGNATURE") for payload in (COMMIT, tag))
    for payload in (b"", b"Any other text\n", b"certificate version 0.1\n" + COMMIT, COMMIT + b"x" * MAX_SIGNED_BYTES):
        assert answer(payload).problem and not answer(payload).data
    monkeypatch.setattr(program, "SIGNING_SECONDS", 0.05)
    slow = Setting("gpg.ssh.program", str(script(tmp_path / "slow", "sleep 60")))
    assert "gave no answer" in answer(COMMIT, slow).problem
