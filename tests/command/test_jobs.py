import sys
import urllib.request

import pytest

from stockade.attacks.listener import Listener
from support import (
    alive,
    audit_lines,
    begin,
    eventually,
    free_port,
    listens,
    programs_of,
    stockade,
    until_printed,
    write_policy,
)

ANY = {"arguments": "any"}
PYTHON = {"arguments": "any", "read": [sys.base_prefix, sys.prefix]}
FETCH = "import sys, urllib.request as u; print(u.urlopen(sys.argv[1], timeout=9).read().decode())"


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

    jobs = [
        begin(session, "sh", "-c", f"trap 'touch {name}; exit' TERM; echo ready; sleep 600 & wait") for name in "ab"
    ]
    assert "limits.jobs" in session.call("run_command", command=["sleep", "0"], background=True).text
    for job in jobs:
        until_printed(session, job, "ready")
    stopped = session.call("stop_job", job=jobs[0])
    assert not stopped.failed and "The program added a." in stopped.notice
    running = programs_of(session)
    session.process.stdin.close()
    session.process.wait(30)
    assert running and not any(map(alive, running)) and (project / "b").exists()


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
