"""Record two histories that the installed Stockade makes: a whole one, and one whose last landing was cut off.

    PYTHONPATH=RELEASED/tests:RELEASED/bench:tests RELEASED/.venv/bin/python -m compatibility.record_history

It was run with a checkout of 8fe6fcf as RELEASED. Never run it to make a test pass: users still have the old files.
The policy is its input.
"""

import json
import os
import re
import signal
import tempfile
from pathlib import Path

from compatibility.stored_history import HISTORIES, RELEASE, fingerprint, key_of, pack, state_of
from stockade.attacks.session import Session
from support import STOCKADE, descendants, eventually, git, plant, stockade

WRECK = "echo new > a.txt; echo new > b.txt; mkdir -p made/in; echo new > made/in/file; rm -r src; echo new > z.txt"


def build(root, more):
    plant(root, {"policy.yaml": (RELEASE / "policy.yaml").read_text()})
    project = plant(root / "project", {"a.txt": "one\ntwo\nthree\n", "b.txt": "bee\n", "src/tax.py": "RATE = 1\n"})
    git(project, "init", "--template=")
    git(project, "config", "user.name", "Carol")
    git(project, "config", "user.email", "carol@example.invalid")
    git(project, "add", ".")
    git(project, "commit", "-m", "First")
    return plant(project, more)


def serve(root, *prefix):
    session = Session([*prefix, *STOCKADE, "serve", "--policy", str(root / "policy.yaml")])
    session.initialize()
    return session


def run(root, *words):
    done = stockade(*words, "--policy", root / "policy.yaml")
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def ok(session, tool, **arguments):
    result = session.call(tool, **arguments, **({"repo_path": "."} if tool.startswith("git_") else {}))
    assert not result.failed, result.blocks


def whole(root):
    many = {f"many/{number}": f"{number}\n" for number in range(301)}
    more = {"big.log": "a line of the log\n" * 60_000, "notes.txt": "untracked\n", "run.sh": "true\n", **many}
    project = build(root, more)
    (project / "run.sh").chmod(0o755)
    first = state_of(project)
    with serve(root) as session:
        ok(session, "edit_file", path="a.txt", edits=[{"oldText": "two", "newText": "2"}])
        ok(session, "write_file", path="new.txt", content="made\n")
        ok(session, "write_file", path="big.log", content="appended\n", append=True)
        ok(session, "move_file", source="notes.txt", destination="src/notes.txt")
        ok(session, "delete_file", path="many", recursive=True)
        ok(session, "run_command", command=["sh", "-c", "rm run.sh; echo 'RATE = 2' > src/tax.py"])
        ok(session, "git_create_branch", branch_name="agent/tax")
        ok(session, "git_checkout", branch_name="agent/tax")
        ok(session, "git_add", files=["a.txt", "new.txt", "src/tax.py"])
        ok(session, "git_commit", message="Raise the rate")
        ok(session, "write_file", path="b.txt", content="stashed\n")
        ok(session, "git_stash", action="push")
        ok(session, "write_file", path="a.txt", content="a mistake\n")
        run(root, "undo", "--yes")
        ok(session, "run_command", command=["dash", "-c", "true"])
    assert len(list((root / HISTORIES).glob("*/kept/*/*/**/*"))) >= len(many)
    return {"first": first, "last": state_of(project), "changes": json.loads(run(root, "changes", "--json"))}


def cut_off(root):
    """Strace holds the worker up before its third rename, and then everything is killed."""
    project = build(root, {"src/draft.py": "untracked\n"})
    first = state_of(project)
    hold_up = ["strace", "-fqq", "-o/dev/null", "-etrace=renameat2", "-einject=renameat2:delay_enter=60s:when=3"]
    with serve(root, *hold_up) as session:
        session.begin_call("run_command", command=["sh", "-c", WRECK])
        eventually(lambda: (project / "b.txt").read_text() == "new\n")
        for pid in [*descendants(session.process.pid), session.process.pid]:
            os.kill(pid, signal.SIGKILL)
    assert fingerprint(project / "src") in (root / HISTORIES / key_of(root) / "landing.jsonl").read_text()
    assert not (project / "made").exists()
    packed = pack(root)
    changes = json.loads(run(root, "changes", "--json"))
    return {"first": first, "last": state_of(project), "changes": changes, "packed": packed}


if __name__ == "__main__":
    for name in [name for name in os.environ if re.match("XDG_|STOCKADE_", name)]:
        del os.environ[name]
    for name, record in {"whole": whole, "cut-off": cut_off}.items():
        with tempfile.TemporaryDirectory() as folder:
            root = Path(folder).resolve()
            os.environ["HOME"] = str(root)
            facts = record(root)
            packed = facts.pop("packed", None) or pack(root)
            expected = json.dumps(facts, indent=1).replace(str(root), "@ROOT@") + "\n"
            plant(RELEASE, {f"{name}.jsonl": packed, f"{name}.expected.json": expected})
