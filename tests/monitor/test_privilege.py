"""What runs outside a sandbox, watched with strace while every tool is called."""

import os
import re
import sys
from pathlib import Path

import pytest

from repos import Repo, smart_http
from stockade.attacks import stand_in
from stockade.attacks.session import Session
from stockade.registry import installation
from support import STOCKADE, plant, stockade, write_policy

STRACE = ["strace", "-ff", "-y", "-qq", "-s", "300", "--seccomp-bpf", "-e", "trace=%file,%process,getdents64,fchdir"]
LOOKUPS = ("stat", "lstat", "newfstatat", "statx", "readlink", "readlinkat", "access", "faccessat", "faccessat2")


def host_calls(folder):
    """Those of the first process and its offspring, up to where one becomes bubblewrap."""
    traces = {path.suffix[1:]: path for path in folder.iterdir()}
    waiting = [next(pid for pid, path in traces.items() if '"-m", "stockade"' in path.read_text()[:1000])]
    for pid in waiting:
        for line in traces[pid].read_text().splitlines():
            if re.match(r'execve\("[^"]*/bwrap"', line):
                break
            if child := re.match(r"(?:clone3?|v?fork)\(.* = (\d+)$", line):
                waiting.append(child[1])
            if not line.startswith('execve("/usr/bin/nsenter"'):  # it only passes bubblewrap's arguments on
                yield line


def trespasses(lines, project, mounted, own_files):
    """All but looking up a path that is mounted, and the use of the policy and the log."""
    for line in lines:
        only_looks = line.startswith(LOOKUPS) or "O_PATH" in line
        for name in re.findall(rf'["<]({re.escape(str(project))}[^">]*)', line):
            path = Path(name)
            on_the_way = any(place.is_relative_to(path) for place in mounted)
            if not (path.is_relative_to(own_files) or (only_looks and on_the_way)):
                yield line


def every_call(remote_branch):
    repo = {"repo_path": "."}
    return [
        ("write_file", {"path": "new.txt", "content": "one\n"}),
        ("edit_file", {"path": "new.txt", "edits": [{"oldText": "one", "newText": "two"}]}),
        ("create_directory", {"path": "made"}),
        ("copy_file", {"source": "new.txt", "destination": "made/copy"}),
        ("move_file", {"source": "made/copy", "destination": "made/moved"}),
        ("delete_file", {"path": "made", "recursive": True}),
        *((name, {"path": "a.txt"}) for name in ("read_text_file", "read_file", "read_media_file", "get_file_info")),
        *((name, {"path": "."}) for name in ("list_directory", "list_directory_with_sizes", "directory_tree")),
        ("read_multiple_files", {"paths": ["a.txt"]}),
        ("search_files", {"path": ".", "pattern": "**/*.py"}),
        ("search_text", {"path": ".", "pattern": "one"}),
        ("list_allowed_directories", {}),
        ("list_commands", {}),
        ("run_command", {"command": ["cat", "b.py"], "directory": "src"}),
        ("run_command", {"command": ["sh", "-c", "touch .envrc; mkdir -p deep/.git"]}),
        ("run_command", {"command": ["sh", "-e", "-c", "touch staged .zshrc; head -c 5000000 /dev/zero > big"]}),
        ("delete_file", {"path": "big"}),
        ("run_command", {"command": ["sh", "-e", "-c", "rm staged"]}),
        ("run_command", {"command": ["tool"]}),
        ("run_command", {"command": ["sh", "-c", "sleep 600"], "background": True}),
        ("job_output", {"job": "job-1", "wait": 1.5}),
        ("git_status", repo),
        ("stop_job", {"job": "job-1"}),
        *((f"git_{name}", repo) for name in ("status", "diff_unstaged", "diff_staged", "log", "reset")),
        ("git_diff", repo | {"target": "HEAD"}),
        ("git_show", repo | {"revision": "HEAD"}),
        ("git_blame", repo | {"path": "a.txt"}),
        ("git_branch", repo | {"branch_type": "all"}),
        ("git_fetch", repo),
        ("git_fetch", repo | {"remote": "web"}),
        ("git_pull", repo),
        ("git_create_branch", repo | {"branch_name": remote_branch}),
        ("git_checkout", repo | {"branch_name": remote_branch}),
        ("git_add", repo | {"files": ["new.txt"]}),
        ("git_stash", repo),
        ("git_stash", repo | {"action": "pop"}),
        ("git_commit", repo | {"message": "New"}),
        ("git_merge", repo | {"branch": "main"}),
        ("git_rebase", repo | {"onto": "main"}),
        ("git_revert", repo | {"revision": "HEAD"}),
        ("git_cherry_pick", repo | {"revision": "HEAD~"}),
        ("git_tag", repo | {"action": "create", "name": "v1"}),
        ("git_worktree", repo | {"action": "add", "path": "tree"}),
        ("git_merge", repo | {"branch": "spare", "squash": True}),
        ("git_sequence", repo | {"action": "abort"}),
        ("git_worktree", repo | {"action": "remove", "path": "tree"}),
        ("git_delete_branch", repo | {"branch_name": "tree"}),
        ("git_restore", repo | {"paths": ["a.txt"]}),
        ("git_push", repo | {"remote": "origin", "branch": remote_branch}),
        ("query", {"sql": "select 1"}),
        ("list_tables", {}),
        ("export_query", {"sql": "select 1", "path": "export.csv"}),
        ("diagnose", {"topic": "sizes"}),
        ("describe_table", {"table": "notes"}),
        ("execute", {"sql": "insert into notes values ('x')"}),
        ("other_act", {"deed": "write", "target": "made-by-server"}),
        ("search_tools", {"query": "read"}),
        ("execute_code", {"code": "await read_text_file(path='a.txt')"}),
    ]


@pytest.fixture
def policy(tmp_path, cluster):
    project = tmp_path / "project"
    repo = Repo(project)
    repo.branch("spare", {"spare.txt": "three\n"})
    repo.publish(project / "origin.git")
    plant(project, {".env": "x", "bin/tool": "#!/bin/sh\n", "team.cfg": "[user]\nname = Team\n", ".stockade/x": ""})
    (project / "bin/tool").chmod(0o755)
    for event in ("pre-commit", "pre-push"):
        plant(project, {f".git/hooks/{event}": f"#!/bin/sh\ntouch {event}; git add {event}\n"})
        (project / ".git/hooks" / event).chmod(0o755)
    helper = "!echo username=me; echo password=word #"
    plant(tmp_path, {"home/.gitconfig": f'[include]\npath = {project}/team.cfg\n[credential]\nhelper = "{helper}"\n'})
    name = cluster.database("CREATE TABLE notes (note text)")
    writes = {"url": cluster.url(name), "tables": ["notes"]}
    shop = {"url": "${URL}", "writes": writes, "allow_privileged_role": True, "export": {"max_rows": 1}}
    script = {"options": {"-c": "text"}}
    programs = {"cat": {"arguments": "path"}, "tool": {"path": ["bin"]}}
    programs |= {"sh": script | {"write": True}, "sh -e": script | {"write": "staged"}}
    server = {"command": [sys.executable, stand_in.__file__], "tools": ["act"], "write": [project]}
    with smart_http(project, "me:word") as port:
        repo.git("remote", "add", "web", f"http://127.0.0.1:{port}/origin.git")
        remotes = [{"url": project / "origin.git", "push": ["agent/*"]}, {"url": f"http://127.0.0.1:{port}/*"}]
        path = write_policy(
            project / ".stockade",
            files={"write": [project]},
            audit={"path": project / ".stockade/audit.jsonl"},
            filesystem={},
            git={"remotes": remotes, "hooks": {"run": True}},
            postgres={"databases": {"shop": shop}},
            command={"programs": programs},
            servers={"other": server | {"read": [os.path.dirname(stand_in.__file__)]}},
            tools={"mode": "code"},
        )
        env = {"HOME": str(tmp_path / "home"), "URL": cluster.url(name, name)}
        env["PATH"] = f"{project}/bin:{os.environ['PATH']}"
        assert stockade("policy", "pin", path, "--yes", env=env).returncode == 0
        yield path, os.environ | env


def test_nothing_outside_a_sandbox_touches_a_write_grant_or_loads_a_worker(policy, tmp_path):
    path, env = policy
    project = tmp_path / "project"
    traces = tmp_path / "traces"
    traces.mkdir()
    calls = every_call("agent/x")
    with Session([*STRACE, "-o", f"{traces}/pid", *STOCKADE, "serve", "--policy", str(path)], env) as session:
        session.timeout = 120
        session.initialize()
        for tool, arguments in calls:
            result = session.call(tool, **arguments)
            assert not result.failed, (tool, result.blocks)
        assert "no such result" in session.call("read_result", handle="none").text
        session.process.stdin.close()
        session.process.wait(30)
    spellings = {"call_tool", "read_result", "resources/list", "resources/read"}
    assert installation().tools - spellings <= {tool for tool, _ in calls}
    assert not (project / ".envrc").exists() and (project / "made-by-server").exists()
    assert (project / "pre-commit").exists() and (project / "pre-push").exists()

    lines = list(host_calls(traces))
    names = (
        ".env",
        ".git/config",
        ".git/config.worktree",
        ".git/hooks",
        ".git/objects",
        ".git/lfs",
        "origin.git",
        "team.cfg",
    )
    mounted = [project / name for name in names]
    assert list(trespasses(lines, project, mounted, project / ".stockade")) == []
    assert [line for line in lines if re.search(r"stockade/(\w+/)*worker/", line)] == []

    # The trace does show what it is meant to: the monitor's modules, its own git, and a file that it reads.
    assert any("stockade/monitor/" in line for line in lines) and any('"credential", "fill"' in line for line in lines)
    assert any("policy.yaml" in line for line in trespasses(lines, project, mounted, tmp_path / "elsewhere"))
