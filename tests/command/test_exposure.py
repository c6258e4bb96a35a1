"""A hidden path that appears while a program runs."""

import shutil
import time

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


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("place", ["../away", ".aws/inner", "renamed"])
def test_a_folder_that_leaves_the_grants_shows_nothing_new(serve, project, place, background):
    plant(project, {"public/deep/a": "", ".aws/config": ""})
    session = serve({"sh": ANY | {"write": "staged"}})
    script = "cd public/deep; touch own; sleep 1; cat new"
    call = session.begin_call("run_command", command=["sh", "-c", script], background=background)
    until_it_runs(session)
    (project / "public").rename(project / place)
    plant(project / place, {"deep/new": "MARK"})
    result = Result(session.wait(call))
    if background:
        result = session.call("job_output", job="job-1", wait=30)
    assert ("moved out of its sight" in result.notice) == (place != "renamed")
    assert ("MARK" in result.text) == (place == "renamed" and not background)  # a job's layer follows the rename


def test_a_hidden_file_is_not_read_through_the_old_name_of_its_folder(serve, project):
    plant(project, {"app/.env": "old", "next/a": ""})
    session = serve({"sh": ANY | {"write": "staged"}})
    call = session.begin_call("run_command", command=["sh", "-c", "ls next; sleep 1.5; tee copy < next/.env"])
    until_it_runs(session)
    shutil.rmtree(project / "app")
    (project / "next").rename(project / "app")
    assert "a" in session.call("run_command", command=["sh", "-c", "ls app"]).text  # the watcher has seen that much
    plant(project, {"app/.env": "MARK"})
    result = Result(session.wait(call))
    assert "app/.env" in result.notice and "MARK" not in str(result.blocks) and not (project / "copy").exists()


def test_a_job_goes_on_while_a_build_swaps_folders(serve, project):
    plant(project, {"dist/a": ""})
    session = serve({"sh": ANY | {"write": "staged"}})
    job = begin(session, "sh", "-c", "cat dist/a; sleep 600")
    until_it_runs(session)
    for round_ in range(30):
        plant(project, {"next/inner/a": ""})
        time.sleep(0.01 * (round_ % 6))
        (project / "dist").rename(project / "old")
        (project / "next").rename(project / "dist")
        plant(project, {"old/lock": "", "dist/inner/stamp": ""})
        shutil.rmtree(project / "old")
    assert session.call("job_output", job=job, wait=0.5).text.startswith("Still running")


def test_a_job_goes_on_when_a_folder_is_only_moved_away(serve, project):
    plant(project, {"public/a": ""})
    session = serve({"sh": ANY | {"write": "staged"}})
    job = begin(session, "sh", "-c", "ls public; sleep 600")
    until_it_runs(session)
    plant(project, {"public/b": ""})
    (project / "public").rename(project.parent / "trash")
    (project.parent / "trash/a").unlink()
    assert session.call("job_output", job=job, wait=0.5).text.startswith("Still running")


def test_a_job_is_stopped_and_its_unread_output_withheld(serve, project):
    session = serve({"sh": ANY | {"write": "staged", "cache": True}})
    job = begin(session, "sh", "-c", COPY.format(".", "app", 600).replace("app*", "app/.env"))
    until_printed(session, job, "ready")
    plant(project, {"ordinary": "", ".env.swp": "KEY=new"})
    (project / ".env").rename(project / ".env~")  # as vim saves; the layer goes on hiding all three
    plant(project, {".env": "KEY=new"})
    assert session.call("job_output", job=job, wait=0.5).text == "Still running"
    plant(project.parent, {"app/.env": "MARK"})
    (project.parent / "app").rename(project / "app")
    ended = session.call("job_output", job=job, wait=30)
    assert f"{project}/app/.env" in ended.notice and "MARK" not in str(ended.blocks)
    assert not (project / "copy").exists() and "MARK" not in session.run("sh", "-c", "cat ~/kept").text


@pytest.mark.parametrize("background", [False, True])
def test_a_program_that_has_removed_the_cover_of_a_deleted_file_is_stopped_when_that_returns(
    serve, project, background
):
    session = serve({"sh": ANY | {"write": "staged"}})
    script = """until ls | grep -q gone; do sleep 0.005; done; touch .env; rm .env
        until ls -A | grep -qx .env; do sleep 0.01; done; cat .env; cp .env copy; rm .env"""
    call = session.begin_call("run_command", command=["sh", "-c", script], background=background)
    until_it_runs(session)
    (project / ".env").unlink()
    (project / "gone").touch()
    eventually(lambda: any("0.01" in proc(pid, "cmdline").split("\0") for pid in programs_of(session)))
    (project / ".env").write_text("MARK")
    result = Result(session.wait(call))
    if background:
        result = session.call("job_output", job="job-1", wait=30)
    assert "was made or replaced" in result.notice and "MARK" not in result.text and not (project / "copy").exists()


@pytest.mark.parametrize(("source", "target"), [("draft", ".env"), (".env", "backup")])
def test_a_hidden_file_that_had_an_open_name_counts_too(serve, project, source, target):
    session = serve({"sh": ANY})
    job = begin(session, "sh", "-c", "sleep 600")
    plant(project, {"draft": "KEY=new"})
    (project / source).rename(project / target)
    assert f"{project}/.env" in session.call("job_output", job=job, wait=30).notice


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
