"""What the history and the layers cost. Needs Node.js."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import count
from pathlib import Path

from harness import STOCKADE, calling, compare, connect, copy_stdlib, git, node_server, ours, report

SCRIPT = {"options": {"-c": "text"}}
PROGRAMS = {"sh": SCRIPT | {"write": "staged"}, "dash": SCRIPT | {"write": True}}


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def many_files(folder, number):
    for each in range(number):
        path = folder / f"package{each // 200}/lib{each // 20}/module{each}.js"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"// {each}\n" * 50)


def serving(folder, tree):
    return ours(
        "serve",
        folder,
        files={"write": [tree], "read": [folder / "many"]},
        filesystem={},
        git={},
        command={"programs": PROGRAMS},
    )


def small_changes(folder):
    tree = folder / "tree"
    files = copy_stdlib(tree)
    for name in ("mine.txt", "theirs.txt"):
        (tree / name).write_text("0123456789" * 299 + "<0>")
    with (
        connect(serving(folder, tree)) as mine,
        connect([*node_server("server-filesystem", "2026.8.31"), tree]) as theirs,
    ):

        def editing(session, name):
            numbers = count()

            def edit():
                number = next(numbers)
                edits = [{"oldText": f"<{number}>", "newText": f"<{number + 1}>"}]
                calling(session, "edit_file", path=tree / name, edits=edits)()

            return edit

        compare("edit_file, 3 kB", editing(mine, "mine.txt"), editing(theirs, "theirs.txt"), 500, 1.2)
        content = "0123456789" * 300
        writes = (
            calling(s, "write_file", path=tree / name, content=content)
            for s, name in ((mine, "mine.txt"), (theirs, "theirs.txt"))
        )
        compare("write_file, 3 kB", *writes, 500, 1.2)
        commands = (calling(mine, "run_command", command=[shell, "-c", "echo x >> os.py"]) for shell in PROGRAMS)
        compare(f"staged over in place, {files} files", *commands, 100, 1.3)


def landing(folder):
    """From the program's last act to the reply. The program notes that moment."""
    tree = folder / "landing"
    tree.mkdir()
    mine = []
    copies = []
    with connect(serving(folder, tree)) as session:
        for number in range(5):
            reply = session.call("run_command", command=["sh", "-c", f"cp -a ../many new{number}; date +%s.%N"])
            mine.append(time.time() - float(reply.text.split()[-1]))
            assert "(20000 files)" in reply.notice, reply.notice
            copies.append(
                seconds(lambda n=number: subprocess.run(["cp", "-a", folder / "many", tree / f"copy{n}"], check=True))
            )
    landed, copied = statistics.median(mine), statistics.median(copies)
    report("landing 20,000 files, over cp -a", landed / copied, 1.0, f"{landed:.2f} s over {copied:.2f} s")


def large_deletion(folder):
    tree = folder / "large"
    (tree / "data").mkdir(parents=True)
    for number in range(8):
        (tree / f"data/{number}").write_bytes(os.urandom(1 << 20) * 128)
    inodes = {path.stat().st_ino for path in (tree / "data").iterdir()}
    command = serving(folder, tree)
    with connect(command) as session:
        deleting = seconds(calling(session, "run_command", command=["sh", "-c", "rm -r data"]))
    undoing = seconds(
        lambda: subprocess.run([*STOCKADE, "undo", "--yes", *command[-2:]], check=True, capture_output=True)
    )
    copied = len({path.stat().st_ino for path in (tree / "data").iterdir()} - inodes)
    report("deleting 1 GB and undoing it: files copied", copied, 0, f"{deleting:.2f} s and {undoing:.2f} s")


def many_changes(folder):
    """Writes, appends, moves and deletions, over a tenth as many files as there are changes."""

    def undoing(changes):
        (home := folder / f"undo{changes}").mkdir()
        (home / "many").mkdir()
        (tree := home / "tree").mkdir()
        command = serving(home, tree)
        with connect(command) as session:
            for number in range(changes // 5):
                name = f"file{number % (changes // 10)}"
                calling(session, "write_file", path=name, content=f"{number}\n")()
                calling(session, "write_file", path=name, content="more\n", append=True)()
                calling(session, "move_file", source=name, destination="moved")()
                calling(session, "copy_file", source="moved", destination=name)()
                calling(session, "delete_file", path="moved")()
        argv = [*STOCKADE, "undo", "--yes", "--since", "1h", *command[-2:]]
        took = seconds(lambda: subprocess.run(argv, check=True, capture_output=True))
        assert not list(tree.iterdir())
        return took

    few, many = undoing(3000), undoing(30_000)
    report("undoing 30,000 changes, over 3,000", many / few, 11, f"{many:.1f} s over {few:.1f} s")


def large_restore(folder):
    tree = folder / "restore"
    many_files(tree / "src", 30_000)
    git(tree, "init", "-q")
    git(tree, "add", ".")
    git(tree, "commit", "-qm", "Start")

    def after_edits(work):
        for path in (tree / "src").rglob("*.js"):
            path.write_text("edited")
        return seconds(work)

    with connect(serving(folder, tree)) as session:
        restore = calling(session, "git_restore", repo_path=tree, paths=["src"])
        pairs = [(after_edits(restore), after_edits(lambda: git(tree, "restore", "src"))) for _ in range(3)]
    mine, theirs = map(statistics.median, zip(*pairs, strict=True))
    report("git_restore of 30,000 files, over git", mine / theirs, 3, f"{mine:.1f} s over {theirs:.1f} s")


def large_move(folder):
    tree = folder / "move"
    for number in range(300_000):
        if not number % 100:
            (inner := tree / f"0/package{number // 2000}/lib{number // 100}").mkdir(parents=True)
        (inner / f"module{number}.js").touch()
    numbers = count()
    with connect(serving(folder, tree)) as session:

        def move():
            number = next(numbers)
            calling(session, "move_file", source=str(number), destination=str(number + 1))()

        compare(
            "move_file of 300,000 files, over find",
            move,
            lambda: subprocess.run(["find", tree], stdout=subprocess.DEVNULL),
            5,
            3,
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name).resolve()
        os.environ["XDG_STATE_HOME"] = str(scratch / "state")
        many_files(scratch / "many", 20_000)
        for part in (small_changes, landing, large_deletion, many_changes, large_restore, large_move):
            if part.__name__ in sys.argv or len(sys.argv) == 1:
                part(scratch)
