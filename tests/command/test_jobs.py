import socket
import sys
import time
import urllib.request

import pytest

from repos import Repo
from stockade.attacks.listener import Listener
from stockade.attacks.session import Result
from support import alive, audit_lines, eventually, listens, plant, programs_of, stockade, write_policy

ANY = {"arguments": "any"}
PYTHON = {"arguments": "any", "read": [sys.base_prefix, sys.prefix]}
FETCH = "import sys, urllib.request as u; print(u.urlopen(sys.argv[1], timeout=9).read().decode())"
TICK = "while :; do echo >> ticks; sleep 0.01; done"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def begin(session, *words, **more):
    started = session.call("run_command", command=words, background=True, **more)
    assert started.text.startswith("Started job-"), started.blocks
    return started.text.split()[1].rstrip(".")


def until_printed(session, job, text):
    eventually(lambda: text in session.call("job_output", job=job, wait=0.05).text)


def test_output_comes_once_and_the_changes_land_at_the_end(serve, project, tmp_path):
    session = serve({"sh": ANY | {"write": "staged"}})
    script = r"printf 'one \303'; until ls | grep -q go; do sleep 0.02; done; printf '\251'; touch made; exit 3"
    job = begin(session, "sh", "-c", script)
    until_printed(session, job, "Still running\nstdout:\none ")
    assert session.call("job_output", job=job).text == "Still running" and not (project / "made").exists()
    assert f"{job} is running: sh -c" in session.call("list_commands").text
    (project / "go").touch()
    last = session.call("job_output", job=job, wait=30)
    assert (last.text, last.notice) == ("Exit code: 3\nstdout:\né", "The program added made.")
    assert session.call("stop_job", job=job).text == "Exit code: 3"
    [ending] = [line for line in audit_lines(tmp_path) if "job" in line["ms"]]
    assert ending["exit_code"] == 3 and ending["paths"] == [str(project / "made")]
    assert stockade("undo", "--yes", ending["change"], "--policy", tmp_path / "policy.yaml").returncode == 0
    assert not (project / "made").exists()
    assert f"known: {job}" in session.call("job_output", job="job-9").text


def test_jobs_are_bounded_and_end_with_the_connection(start, project, tmp_path):
    programs = {"sh": ANY | {"write": "staged"}, "sleep": ANY | {"timeout": 0.3}}
    policy = write_policy(tmp_path, files={"write": [project]}, command={"programs": programs}, limits={"jobs": 2})
    session = start("command", "--policy", policy)
    timed_out = session.call("job_output", job=begin(session, "sleep", "60"), wait=30)
    assert timed_out.failed and "Timed out after 0.3 s (command.programs.sleep.timeout)" in timed_out.notice
    flood = session.call("job_output", job=begin(session, "sh", "-c", "seq 3000000"), wait=30)
    assert len(flood.text) <= 60_000 and flood.text.endswith("3000000\n") and "left out" in flood.text

    jobs = [begin(session, "sh", "-c", "touch made; echo ready; sleep 600") for _ in range(2)]
    assert "limits.jobs" in session.call("run_command", command=["sleep", "0"], background=True).text
    until_printed(session, jobs[0], "ready")
    stopped = session.call("stop_job", job=jobs[0])
    assert not stopped.failed and "discarded: made" in stopped.notice
    running = programs_of(session)
    session.process.stdin.close()
    session.process.wait(30)
    assert running and not any(map(alive, running)) and not (project / "made").exists()


def test_a_new_policy_ends_only_the_jobs_that_it_no_longer_allows(serve, project, tmp_path):
    rules = {"sh": ANY, "dash": ANY | {"reveal": [".env"]}, "sleep": ANY}
    session = serve(rules)
    kept, narrowed = (begin(session, shell, "-c", "sleep 600") for shell in ("sh", "dash"))
    removed = begin(session, "sleep", "600")
    programs = {"sh": ANY | {"network": ["localhost:9"]}, "dash": ANY, "true": {}}
    write_policy(tmp_path, files={"write": [project]}, command={"programs": programs})
    for job in (narrowed, removed):
        assert "the policy has changed" in session.call("job_output", job=job, wait=30).notice
    assert session.call("job_output", job=kept, wait=1.2).text == "Still running"
    write_policy(tmp_path, files={"write": [project], "hide": ["readme"]}, command={"programs": programs})
    assert "the policy has changed" in session.call("job_output", job=kept, wait=30).notice
    eventually(lambda: not programs_of(session))


@pytest.mark.parametrize("address", ["127.0.0.1", "::1"])
def test_a_port_is_reached_by_the_person_by_commands_and_by_earlier_jobs(serve, project, address):
    port = free_port()
    url = f"http://localhost:{port}/readme"
    with Listener() as granted:
        server = PYTHON | {"ports": [port], "write": True, "network": [f"localhost:{granted.port}"]}
        session = serve({sys.executable: PYTHON, f"{sys.executable} -u": server, "sh": PYTHON | {"write": True}})
        fetch = [sys.executable, "-c", FETCH]
        earlier = begin(session, "sh", "-c", 'until "$@"; do sleep 0.1; done', "sh", *fetch, url)
        job = begin(session, sys.executable, "-u", "-m", "http.server", "--bind", address, str(port))
        until_printed(session, job, "Serving HTTP")
        assert "hello" in session.call("job_output", job=earlier, wait=30).text
        (project / "readme").write_text("edited")
        assert urllib.request.urlopen(url).read() == b"edited"
        assert "edited" in session.run(*fetch, url).text
        assert "edited" in session.run("sh", "-c", '"$@"', "sh", *fetch, url).text
        assert "refused" in session.run(*fetch, f"http://localhost:{granted.port}/").text and not granted.reached
    session.call("stop_job", job=job)
    assert not listens(port) and "refused" in session.run(*fetch, url).text


def test_a_port_that_the_person_uses_stays_theirs(serve):
    with Listener() as theirs:
        session = serve({"sleep": ANY | {"ports": [theirs.port]}})
        assert "the port is in use" in session.run("sleep", "600", background=True).text
        assert urllib.request.urlopen(f"http://127.0.0.1:{theirs.port}/").read() == b"reached"


def test_a_job_that_writes_in_place_blocks_nothing_and_stands_still_for_git(start, tmp_path):
    repo = Repo(tmp_path / "project")
    plant(repo.path, {".gitignore": "ticks*\n"})
    programs = {"sh": ANY | {"write": True}}
    keys = {"files": {"write": [repo.path]}, "filesystem": {}, "git": {}, "command": {"programs": programs}}
    with socket.create_server(("127.0.0.1", 0)) as slow:
        url = f"http://127.0.0.1:{slow.getsockname()[1]}/x"
        repo.git("remote", "add", "origin", url)
        policy = write_policy(tmp_path, **keys | {"git": {"remotes": [{"url": url}]}})
        session, other = (start("serve", "--policy", policy) for _ in range(2))
        job = begin(session, "sh", "-c", TICK)

        def ticks(name="ticks"):
            return (repo.path / name).stat().st_size if (repo.path / name).exists() else 0

        eventually(ticks)
        call = other.begin_call("git_fetch", repo_path=".")
        with slow.accept()[0]:
            before = ticks()
            time.sleep(0.3)
            assert ticks() == before
    assert Result(other.wait(call)).failed
    eventually(lambda: ticks() > before)

    begin(other, "sh", "-c", TICK.replace("ticks", "ticks2"))
    for name in ("ticks2", "ticks"):
        seen = ticks(name)
        eventually(lambda name=name, seen=seen: ticks(name) > seen)
    assert not session.call("write_file", path="new", content="x").failed
    assert not session.call("git_add", repo_path=".", files=["new"]).failed
    assert session.call("job_output", job=job).text == "Still running"
    assert repo.git("diff", "--cached", "--name-only") == "new"


@pytest.mark.parametrize("write", [False, True])
def test_a_job_is_stopped_when_a_secret_appears(serve, project, write):
    session = serve({"sleep": ANY | {"write": write}})
    job = begin(session, "sleep", "600")
    plant(project, {"ordinary": "", "draft": "KEY=new"})
    assert session.call("job_output", job=job, wait=1.3).text == "Still running"
    secret = project / (".env" if write else ".env.local")  # a layer keeps a replaced file hidden
    (project / "draft").rename(secret)
    assert f"is new or was replaced: {secret}" in session.call("job_output", job=job, wait=30).notice
    assert secret.read_text() == "KEY=new"


def test_a_guarded_file_from_a_checkout_is_not_taken_for_a_jobs(start, tmp_path):
    repo = Repo(tmp_path / "project")
    repo.branch("tasks", {".vscode/tasks.json": "{}"})
    keys = {"files": {"write": [repo.path]}, "git": {}, "command": {"programs": {"sleep": ANY | {"write": True}}}}
    session = start("serve", "--policy", write_policy(tmp_path, **keys), elicitation={})
    session.answer = lambda question: {"action": "accept", "content": {"allow": True}}
    job = begin(session, "sleep", "600")
    assert not session.call("git_checkout", repo_path=".", branch_name="tasks").failed
    assert "is new or was replaced" in session.call("job_output", job=job, wait=30).notice
    assert (repo.path / ".vscode/tasks.json").read_text() == "{}"


def test_jobs_in_code_mode(start, project, tmp_path):
    keys = {"command": {"programs": {"echo": ANY}}, "tools": {"mode": "code"}}
    session = start("serve", "--policy", write_policy(tmp_path, files={"write": [project]}, **keys))
    code = (
        "job = (await run_command(command=['echo', 'hi'], background=True))['job']\nawait job_output(job=job, wait=9)"
    )
    assert session.call("execute_code", code=code).text == str({"exit_code": 0, "stdout": "hi\n", "stderr": ""})


def test_a_job_outlasts_a_policy_that_is_saved_by_renaming(start, project):
    (folder := project / ".stockade").mkdir()
    policy = write_policy(
        folder, files={"write": ["."]}, command={"programs": {"sleep": ANY | {"write": True}}}, audit={}
    )
    session = start("command", "--policy", policy)
    job = begin(session, "sleep", "600")
    (folder / "draft").write_text(f"{policy.read_text()}\n# saved\n")
    (folder / "draft").rename(policy)
    assert session.call("job_output", job=job, wait=1.5).text == "Still running"
