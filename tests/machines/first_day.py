"""What a new user does first, in the folder that is given: `policy init`, commands, a job, a hooked commit and `undo`.

It runs on the interpreter that has Stockade installed, and needs nothing else of the tests. The folder may hold empty
mounts or subvolumes named `deps` and `lib/cache`.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

from stockade.attacks.session import Session

STOCKADE = [sys.executable, "-I", "-m", "stockade"]
MAKEFILE = """\
.PHONY: build test watch
build:
\ttest ! -e .env
\tgit log --format=%s | grep First
\tcat deps/old/index lib/cache/a >out.txt
\techo built >>main.txt
\trm -r deps/old && mkdir deps/new && echo new >deps/new/index
\thead -c 3000000 /dev/urandom >deps/large
\techo changed >lib/cache/a
\tmv docs manual
\trm -r examples && touch examples
test:
\tcat main.txt deps/new/index && test ! -e deps/old
watch:
\tuntil test -e deps/go; do sleep 0.05; done; cat deps/go >seen.txt; rm lib/b
"""
HOOK = "#!/bin/sh\n! grep -q forbidden main.txt && echo checked >deps/checked\n"
FILES = {
    "Makefile": MAKEFILE,
    "main.txt": "main\n",
    "docs/page": "page\n",
    "examples/deep/one": "one\n",
    "notes/deep/note": "note\n",
    "lib/b": "b\n",
    "lib/cache/a": "a\n",
    "deps/old/index": "old\n",
    ".env": "KEY=marker\n",
    ".gitignore": ".env\ndeps\nlib/cache\n",
}


def run(*argv):
    done = subprocess.run(argv, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, (argv, done.stdout, done.stderr)
    return done.stdout


def state():
    paths = (path for path in Path().rglob("*") if path.parts[0] not in (".git", ".stockade"))
    return {str(path): path.is_file() and path.read_bytes() for path in paths}, run("git", "log", "--format=%H")


def make_project():
    for name, text in FILES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    Path("examples/large").write_bytes(os.urandom(5_000_000))
    os.link("examples/large", "examples/deep/twin")
    run("git", "init", "-q")
    run("git", "config", "user.name", "Test")
    run("git", "config", "user.email", "test@example.invalid")
    run("git", "add", ".")
    run("git", "commit", "-qm", "First")
    Path(".git/hooks").mkdir(exist_ok=True)
    Path(".git/hooks/pre-commit").write_text(HOOK)
    Path(".git/hooks/pre-commit").chmod(0o755)


def work(session):
    def ok(tool, **arguments):
        result = session.call(tool, **arguments)
        assert not result.failed and "dropped" not in result.notice, (tool, result.blocks, session.stderr)
        return result

    built = ok("run_command", command=["make", "build"])
    assert built.text.startswith("Exit code: 0"), built.blocks
    assert Path("out.txt").read_text() == "old\na\n" and Path("lib/cache/a").read_text() == "changed\n", built.blocks
    assert sorted(os.listdir("deps")) == ["large", "new"] and os.listdir("manual") == ["page"], built.blocks
    assert not Path("docs").exists()
    ok("move_file", source="notes", destination="manual/notes")
    assert Path("manual/notes/deep/note").exists() and not Path("notes").exists() and Path("examples").is_file()
    ok("write_file", path="deps/new/index", content="edited\n")
    assert "main\nbuilt\nedited\n" in ok("run_command", command=["make", "test"]).text

    job = ok("run_command", command=["make", "watch"], background=True).text.split()[1].rstrip(".")
    ok("write_file", path="deps/go", content="go\n")
    assert any("Exit code: 0" in ok("job_output", job=job, wait=30).text for _ in range(4))
    assert Path("seen.txt").read_text() == "go\n" and not Path("lib/b").exists()

    ok("git_add", repo_path=".", files=["."])
    ok("git_commit", repo_path=".", message="Second")
    assert Path("deps/checked").exists() and run("git", "status", "--porcelain") == ""
    ok("write_file", path="main.txt", content="forbidden\n")
    ok("git_add", repo_path=".", files=["main.txt"])
    assert session.call("git_commit", repo_path=".", message="Third").failed
    ok("git_reset", repo_path=".")
    ok("git_restore", repo_path=".", paths=["main.txt"])
    assert Path("main.txt").read_text() == "main\nbuilt\n"


def main(folder):
    os.chdir(folder)
    if not Path("Makefile").exists():
        make_project()
    before = state()
    began = time.strftime("%Y-%m-%dT%H:%M:%S")
    run(*STOCKADE, "policy", "init")
    print(run(*STOCKADE, "doctor", "--policy", ".stockade/policy.yaml").partition("\nThe filesystem")[0])
    with Session([*STOCKADE, "serve", "--policy", ".stockade/policy.yaml"]) as session:
        session.timeout = 120
        session.initialize()
        work(session)
    run(*STOCKADE, "undo", "--since", began, "--yes")
    assert state() == before


if __name__ == "__main__":
    main(sys.argv[1])
