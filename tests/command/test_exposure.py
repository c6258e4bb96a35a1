"""A hidden path that appears while a program runs."""

import pytest

from stockade.attacks.session import Result
from support import begin, eventually, plant, proc, programs_of, until_printed

ANY = {"arguments": "any"}
# It keeps what it reads in every place that it has.
COPY = """cat ~/kept; echo ready; until ls -A {0} | grep -q {1}; do sleep 0.005; done
cat {0}/{1}* | tee copy ~/kept; touch "$(cat {0}/{1}*)"; sleep {2}"""


def until_it_runs(session):
    eventually(lambda: any(proc(pid, "comm") in ("sleep\n", "grep\n") for pid in programs_of(session)))


@pytest.mark.parametrize("write", [False, "staged"])
@pytest.mark.parametrize("stays", [True, False])
def test_nothing_of_a_command_that_could_have_read_it_is_shown_or_kept(serve, project, write, stays):
    session = serve({"sh": ANY | {"write": write, "cache": True}})

    def run_beside(name):
        call = session.begin_call("run_command", command=["sh", "-c", COPY.format(".", name, 0.3)])
        until_it_runs(session)
        (project / "draft").write_text(f"MARK{name}")
        (project / "draft").rename(project / name)
        if not stays and name.startswith(".env"):
            (project / name).unlink()
        return Result(session.wait(call))

    assert "MARKplain" in run_beside("plain").text
    (project / "copy").unlink(missing_ok=True)
    result = run_beside(".env.local")
    assert result.failed and ".env.local" in result.notice and "MARK" not in str(result.blocks)
    assert not (project / "copy").exists() and not (project / "MARK.env.local").exists()
    assert "MARK" not in session.run("sh", "-c", "cat ~/kept .env.local").text


def test_a_job_is_stopped_and_its_unread_output_withheld(serve, project):
    session = serve({"sh": ANY | {"write": "staged", "cache": True}})
    job = begin(session, "sh", "-c", COPY.format(".", "app", 600).replace("app*", "app/.env"))
    until_printed(session, job, "ready")
    plant(project, {"ordinary": "", "draft": "KEY=new"})
    (project / "draft").rename(project / ".env")  # the layer goes on hiding this one
    assert session.call("job_output", job=job, wait=0.5).text == "Still running"
    plant(project.parent, {"app/.env": "MARK"})
    (project.parent / "app").rename(project / "app")
    ended = session.call("job_output", job=job, wait=30)
    assert f"{project}/app/.env" in ended.notice and "MARK" not in str(ended.blocks)
    assert not (project / "copy").exists() and "MARK" not in session.run("sh", "-c", "cat ~/kept").text


def test_a_mask_in_a_read_grant_goes_when_its_file_is_replaced(serve, tmp_path):
    notes = plant(tmp_path / "notes", {".env": "old", "draft": "MARK"})
    session = serve({"sh": ANY | {"write": "staged"}}, files={"read": [notes]})
    job = begin(session, "sh", "-c", f"echo ready; until cat {notes}/.env 2>/dev/null; do sleep 0.005; done; sleep 600")
    until_printed(session, job, "ready")
    (notes / "draft").rename(notes / ".env")
    ended = session.call("job_output", job=job, wait=30)
    assert "was made or replaced" in ended.notice and "MARK" not in ended.text


def test_what_is_revealed_to_a_program_may_appear_but_not_its_neighbour(serve, project):
    plant(project, {"secrets/own": "own", "secrets/other": "MARK"})
    rule = ANY | {"reveal": ["secrets/own", ".env.local"]}
    session = serve({"sh": rule}, files={"hide": ["secrets/"]})
    assert session.run("sh", "-c", "cat secrets/*").text.endswith("own")
    job = begin(session, "sh", "-c", "sleep 600")
    plant(project, {".env.local": "x"})
    assert session.call("job_output", job=job, wait=0.5).text == "Still running"
    plant(project, {"secrets/new": "MARK"})
    assert "secrets/new" in session.call("job_output", job=job, wait=30).notice
