"""A program finds the machine as it is outside, less the host's sockets and secrets."""

import os
import socket
import subprocess
import sys

import pytest

from repos import Repo
from stockade_sandbox.exec_shim import has_landlock
from support import OLD_BWRAP, REFUSING_BWRAP, as_ordinary_user, bwrap_that, eventually, git, plant, stockade, tree_of

ANY = {"arguments": "any"}
PYTHON = {"arguments": "any", "read": [sys.base_prefix, sys.prefix]}
SOCKETS = """
import multiprocessing, socket, sys
if __name__ == "__main__":
    context = multiprocessing.get_context("forkserver")
    with context.Pool(1) as pool, context.Manager() as manager:
        print("own", pool.apply(abs, [-1]), manager.list([2]))
    for path in sys.argv[1:]:
        print("reached" if socket.socket(socket.AF_UNIX).connect_ex(path) == 0 else "refused")
"""
LOOPBACK = """
import http.server, socket, threading, urllib.request
for host in ("127.0.0.1", "127.0.0.3", "127.8.8.8", "0.0.0.0", "localhost", "::1"):
    class Server(http.server.HTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
    server = Server((host, 0), http.server.SimpleHTTPRequestHandler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    name = f"[{host}]" if ":" in host else host
    print(urllib.request.urlopen(f"http://{name}:{server.server_port}/readme").read().decode(), end="")
"""


def test_any_arguments_reach_the_program_as_they_are(serve, project, tmp_path):
    session = serve({"printf": ANY, "cat": ANY})
    words = ["-xvs", "--tb=short", "@file", "", "$(id)", "|", "--"]
    assert session.run("printf", "<%s>", *words).text.endswith("".join(f"<{word}>" for word in words))
    result = session.run("cat", "readme", ".env", "|", str(tmp_path / "policy.yaml"))
    assert "hello" in result.text and result.text.count("No such file") == 3 and "no shell" in result.notice
    assert stockade("policy", "check", "--strict", tmp_path / "policy.yaml").returncode == 0


@pytest.mark.parametrize(("write", "bwrap"), [(False, ""), ("staged", ""), ("staged", OLD_BWRAP), (True, "")])
def test_private_sockets_work_and_the_hosts_do_not(serve, project, tmp_path, write, bwrap):
    plant(tmp_path, {"project/sockets.py": SOCKETS, "notes/x": "", "tools/x": ""})
    rule = ANY | {"write": write, "read": [*PYTHON["read"], tmp_path / "tools"]}
    programs = {sys.executable: rule, f"{sys.executable} -B": rule | {"unix_sockets": True}}
    session = serve(programs, {"read": [tmp_path / "notes"]}, env=bwrap_that(tmp_path, bwrap))
    paths = [str(tmp_path / folder / "s") for folder in ("project", "notes", "tools")]
    listeners = [socket.create_server(path, family=socket.AF_UNIX) for path in paths]
    result = session.run(sys.executable, "sockets.py", *paths)
    if write is True and not has_landlock():
        assert "unix_sockets: true" in result.notice
    else:
        assert result.text == "Exit code: 0\nstdout:\nown 1 [2]\n" + "refused\n" * 3
    assert session.run(sys.executable, "-B", "sockets.py", paths[2]).text.endswith("own 1 [2]\nreached\n")
    for listener in listeners:
        listener.close()


def test_every_loopback_address_works_beside_a_network_grant(serve):
    session = serve({sys.executable: PYTHON | {"network": ["example.invalid"]}})
    result = session.run(sys.executable, "-c", LOOPBACK)
    assert result.text.startswith("Exit code: 0\nstdout:\n" + "hello\n" * 6), result.blocks


def test_public_configuration_time_zone_and_locale(serve):
    env = {"TZ": "XYZ-9", "LC_TIME": "C", "LANG": "C.utf8", "TOKEN": "secret"}
    script = "date -d @0 +%H%Z; echo $LANG $LC_TIME; . /etc/os-release; echo $ID; ls /etc/ssl/certs | wc -l"
    outside = subprocess.run(["sh", "-c", script], env=os.environ | env, capture_output=True, text=True).stdout
    session = serve({"sh": ANY, "mvn": ANY | {"memory": "8GB"}}, env=env)
    assert outside.startswith("09XYZ\n") and session.run("sh", "-c", script).text.endswith(f"stdout:\n{outside}")
    private = "shadow ssh ssl/private maven/settings.xml npmrc pip.conf machine-id environment gitconfig postgresql"
    assert session.run("sh", "-c", f"cd /etc; ls -d {private} 2>/dev/null; echo $TOKEN").text.endswith("stdout:\n\n")
    assert session.run("mvn", "--version").text.startswith("Exit code: 0\nstdout:\nApache Maven")


@pytest.mark.parametrize("write", [False, True])
def test_git_describes_a_work_tree_as_it_does_outside(start, serve, project, tmp_path, write):
    repo = Repo(tmp_path / "main")
    plant(repo.path, {".env.test": "KEY=committed\n"})
    repo.git("add", "-f", ".env.test")
    repo.git("commit", "-m", "Settings")
    repo.git("tag", "-a", "v1", "-m", "One")
    repo.git("worktree", "add", tmp_path / "linked")
    git(project, "clone", repo.path, "clone")
    rule = ANY | {"git": "read", "write": write}
    session = serve({"git": rule, "sh": ANY}, {"write": [project, tmp_path / "linked"]})
    for top in (tmp_path / "linked", project / "clone"):
        result = session.run("git", "describe", "--dirty", directory=top)
        assert (result.text, result.notice) == ("Exit code: 0\nstdout:\nv1\n", "")
        (top / "a.txt").write_text("edited")
        assert session.run("git", "status", "--short", directory=top).text.endswith("stdout:\n M a.txt\n")
        assert git(top, "ls-files", "-v", ".env.test") == "H .env.test"
    assert "No such file" in session.run("sh", "-c", f"ls {repo.path}/.git").text


@pytest.mark.parametrize("write", ["staged", True])
def test_dependencies_install_whole_and_a_git_directory_stays_guarded(serve, project, write):
    names = ".vscode/tasks.json .claude/settings.local.json .env .husky/pre-commit"
    install = "for n in %s; do mkdir -p $(dirname $1/$n); echo x > $1/$n; done"
    session = serve({"sh": ANY | {"write": write}})
    for folder in ("node_modules/a", "web/node_modules/.pnpm/b", ".venv/lib/site-packages/c", "src"):
        session.run("sh", "-c", install % f"{names} .git/config", "sh", folder)
        present = [name for name in (*names.split(), ".git") if (project / folder / name).exists()]
        assert present == ([] if folder == "src" else names.split())
    assert session.run("sh", "-c", "rm -r node_modules web .venv").text == "Exit code: 0"
    assert not (project / "node_modules").exists()


def test_one_program_may_write_what_is_protected_from_the_others(serve, project, tmp_path):
    plant(project, {".venv/lib": "old", ".envrc": "old"})
    rule = ANY | {"write": "staged"}
    session = serve({"sh": rule, "dash": rule | {"unprotect": [".venv", ".envrc"]}}, {"protect": ["/.venv"]})
    for shell, text in (("sh", "old"), ("dash", "new\n")):
        session.run(shell, "-c", "echo new | tee .venv/lib .envrc")
        assert ((project / ".venv/lib").read_text(), (project / ".envrc").read_text()) == (text, "old")
    for words in (["changes"], ["undo", "--yes"], ["undo", "--yes", "--since", "5m"]):
        assert stockade(*words, "--policy", tmp_path / "policy.yaml").returncode == 0
    assert (project / ".venv/lib").read_text() == "old"


@pytest.mark.parametrize("bwrap", ["", OLD_BWRAP, REFUSING_BWRAP])
def test_a_store_is_the_persons_to_read_and_the_programs_own_to_write(serve, tmp_path, bwrap):
    store = plant(tmp_path / "store", {"index": "theirs\n", "old/a": "a\n", "gone": "gone\n", "v/.git": ""})
    missing = tmp_path / "missing/store"
    rule = ANY | {"stores": [store, missing], "env": {"STORE": str(store), "NEW": str(missing)}}
    env = {"HOME": str(tmp_path), **bwrap_that(tmp_path, bwrap)}
    programs = {"sh": rule | {"cache": True}, "dash": rule, "bash": rule | {"write": True}}
    session = serve(programs, env=env, prefix=() if bwrap else as_ordinary_user(tmp_path))
    before = tree_of(store)
    script = "cd $STORE; echo ours > index; rm gone; : > v/.git; mkdir -p old/b; "
    script += "echo b > old/b/b; chmod -R a-w old/b; echo n > $NEW/n"
    assert session.run("sh", "-c", script).blocks == ["Exit code: 0"]
    assert session.run("dash", "-c", "echo lost > $STORE/index").blocks == ["Exit code: 0"]
    read = "cd $STORE; cat index gone old/a old/b/b $NEW/n | xargs"
    assert session.run("bash", "-c", read).text.endswith("ours gone a b n\n")
    assert tree_of(store) == before and not missing.exists()
    (store / "index").write_text("newer\n")
    assert session.run("sh", "-c", read).text.endswith("newer gone a b n\n")


def test_a_folder_of_programs_may_lie_behind_a_link(serve, tmp_path):
    plant(tmp_path, {"sdk/1.0/bin/cat": "#!/bin/sh\necho own"})
    (tmp_path / "sdk/1.0/bin/cat").chmod(0o755)
    (tmp_path / "sdk/current").symlink_to("1.0")
    assert serve({"cat": {"path": [tmp_path / "sdk/current/bin"]}}).run("cat").text.endswith("own\n")


def test_a_covered_file_does_not_seem_to_change(serve):
    session = serve({"sh": ANY | {"write": True}})
    assert session.run("sh", "-c", "test -c .env && ! test .env -ef /dev/null").text == "Exit code: 0"


def test_accents_may_be_in_either_form(serve, project, tmp_path):
    stored = plant(project / "de\u0301", {"a": "old"})
    session = serve({"sh": ANY | {"write": "staged"}})
    session.run("sh", "-c", "echo new > a", directory="d\u00e9")
    assert (stored / "a").read_text() == "new\n"
    assert (
        stockade("undo", "--yes", "--path", project / "d\u00e9/a", "--policy", tmp_path / "policy.yaml").returncode == 0
    )
    assert (stored / "a").read_text() == "old"


def test_a_secret_that_appears_in_a_toolchain_is_hidden_from_the_next_call(serve, tmp_path):
    tools = plant(tmp_path / "tools", {"lib/plain": "plain\n"})
    session = serve({"sh": {"arguments": "any", "read": [tools]}})
    script = f"cat {tools}/lib/plain {tools}/lib/.env {tools}/new/.env"
    assert "plain" in session.run("sh", "-c", script).text
    plant(tools, {"lib/.env": "KEY=secret\n", "new/.env": "KEY=secret\n"})
    result = session.run("sh", "-c", script)
    assert "plain" in result.text and "KEY=" not in result.text


def test_a_command_beside_a_job_sees_a_toolchain_as_it_is_now(serve, tmp_path):
    tools = plant(tmp_path / "tools", {"old": ""})
    session = serve({"sh": {"arguments": "any", "write": "staged", "read": [tools]}})
    session.run("sh", "-c", f"cat {tools}/new; touch {tools}/old; sleep 600", background=True)
    output = []
    eventually(lambda: output.append(session.call("job_output", job="job-1").text) or "Read-only" in "".join(output))
    plant(tools, {"new": "installed\n"})
    assert session.run("sh", "-c", f"cat {tools}/new").text.endswith("installed\n")
