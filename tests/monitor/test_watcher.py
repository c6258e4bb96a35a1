"""The survey stays complete, whatever happens on the disk and however little the kernel tells."""

import os
import random
import shutil
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import pytest

from stockade.calls.frames import pack
from stockade.guards import change_queue
from stockade.guards.facts import Facts
from stockade.guards.setup import GuardSetup
from stockade.guards.steps import WatcherSetup
from stockade.guards.worker.main import Watcher
from stockade.registry import installation
from stockade_policy.loading.load import load
from support import as_ordinary_user, git, plant, write_policy

NAMES = ("a", "b", "node_modules", ".env", ".vscode", "tasks.json", "HEAD", "objects", "refs", ".git", "config")
SCRIPT = {"arguments": "any", "write": "staged"}


def change_something(rng, top):
    def somewhere():
        return top.joinpath(*(rng.choice(NAMES) for _ in range(rng.randint(1, 3))))

    path = somewhere()
    if path.resolve() != path.parent.resolve() / path.name or top not in path.parent.resolve().joinpath("x").parents:
        return path.unlink()
    match rng.randrange(7):
        case 0:
            path.mkdir(parents=True)
        case 1:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
        case 2:
            path.symlink_to(somewhere())
        case 3:
            rng.choice(sorted(top.iterdir()) or [path]).rename(path)
        case 4:
            path.rename(top / rng.choice(NAMES))
        case 5:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        case 6:
            plant(path.parent, {".git/config": f"[core]\nhooksPath = {rng.choice('ab')}\n"})


@pytest.mark.parametrize("watches", [10_000, 4, 0])
@pytest.mark.parametrize("seed", range(3))
def test_it_always_equals_a_new_survey(tmp_path, seed, watches):
    (top := tmp_path / "project").mkdir()
    files = load(str(write_policy(tmp_path, files={"write": [top]})), installation()).files
    setup = GuardSetup(files, pack(Facts()), "/usr/bin/git", "/nonexistent")
    queue = change_queue.make_queue()
    watcher = Watcher(WatcherSetup(setup, queue), watches)
    rng = random.Random(seed)
    seen = set()
    for _ in range(120):
        for _ in range(rng.randint(1, 5)):
            with suppress(OSError, RuntimeError):
                change_something(rng, top)
        update = watcher.update()
        assert watcher.found == Watcher(WatcherSetup(setup, None), 0).found
        assert update.must_poll or watches
        seen.add(pack(sorted(watcher.found.paths)))
    os.close(queue)
    assert len(seen) > 10


@pytest.fixture
def serve(start, tmp_path):
    project = plant(tmp_path / "project", {"config/prod": "MARK", "h/pre-commit": "", "app/x": "", "libs/sub/x": ""})

    as_user = cache(partial(as_ordinary_user, tmp_path))  # only once, since a server removes layers in the background

    def serve(prefix=()):
        keys = {"files": {"write": [project]}, "filesystem": {}, "command": {"programs": {"sh": SCRIPT}}}
        policy = write_policy(tmp_path, **keys)
        prefix = [*as_user(), *prefix]
        session = start("serve", "--policy", policy, env={"HOME": str(tmp_path)}, prefix=prefix)
        session.timeout = 120
        session.sh = lambda script: session.call("run_command", command=["sh", "-c", script])
        session.shows = lambda path: (
            "MARK" in session.call("read_text_file", path=path).text + session.sh(f"cat {path}").text
        )
        return session

    serve.project = project
    return serve


@pytest.mark.parametrize("mode", ["300", "000", "600"])
def test_what_a_closed_folder_guards_stays_guarded_also_after_a_restart(serve, mode):
    (serve.project / "app/.env").symlink_to("../config/prod")
    git(serve.project / "libs/sub", "init")
    git(serve.project / "libs/sub", "config", "core.hooksPath", "../../h")
    first = serve()
    assert "changed app, changed libs" in first.sh(f"chmod {mode} app libs").notice
    for session in (first, serve()):
        assert not session.shows("config/prod")
        assert session.call("write_file", path="h/pre-commit", content="x").failed
        assert "added new" in session.sh("echo x > h/pre-commit; touch new").notice
        assert not (serve.project / "h/pre-commit").read_text()
        (serve.project / "new").unlink()


def test_a_link_counts_from_the_next_call_on_also_in_a_flood(serve):
    session = serve()
    assert session.shows("config/prod")
    most = int(Path("/proc/sys/fs/inotify/max_queued_events").read_text())
    for number in range(most + 4000):
        (serve.project / f"n{number}").mkdir()
    (serve.project / "n9/.env").symlink_to("../config/prod")
    assert not session.shows("config/prod")
    (serve.project / "n9/.env").unlink()
    assert session.shows("config/prod")


@pytest.mark.parametrize("limit", ["max_inotify_watches", "max_inotify_instances"])
def test_it_stays_right_when_the_kernel_has_no_more_to_give(serve, limit):
    script = f'echo 0 > /proc/sys/user/{limit} && exec unshare --map-user=1000 --map-group=1000 "$@"'
    session = serve(["unshare", "--map-root-user", "sh", "-c", script, "sh"])
    assert session.shows("config/prod")
    (serve.project / "libs/sub/.env").symlink_to("../../config/prod")
    assert not session.shows("config/prod")


def test_patterns_hold_through_a_link_into_a_dependency_folder(serve):
    project = serve.project
    session = serve()
    assert "dropped" not in session.sh("mkdir node_modules; mv app node_modules; ln -s node_modules/app app").notice
    assert session.call("write_file", path="node_modules/app/.mcp.json", content="x").failed
    assert "dropped" in session.sh("touch app/.mcp.json").notice and not (project / "app/.mcp.json").exists()
    plant(project, {"app/.env": "MARK", "node_modules/other/.env": "MARK"})
    assert not session.shows("node_modules/app/.env") and session.shows("node_modules/other/.env")


@pytest.mark.parametrize(
    "script",
    [
        "ln -s node_modules/made door",
        "ln -s made node_modules/hop; ln -s node_modules/hop door",
        "mkdir node_modules/in; ln -s ../made node_modules/in/sub; ln -s node_modules/in door",
        "ln -s node_modules door",
        "ln -s made node_modules/later",
        "mkdir node_modules/now; touch node_modules/now/.envrc; ln -s node_modules/now door",
    ],
)
def test_no_new_link_gives_a_planted_file_a_guarded_name(serve, script):
    project = plant(serve.project, {"node_modules/made/.envrc": "planted", "node_modules/plain/x": ""})
    (project / "waiting").symlink_to("node_modules/later")
    session = serve()
    assert session.sh("ln -s node_modules/plain fine; ln -s made node_modules/alias").notice.count("added") == 2
    assert "a link into a dependency folder" in session.sh(script).notice
    assert not [path for pattern in ("*/.envrc", "door/*/.envrc") for path in project.glob(pattern)]


def test_a_link_is_not_moved_out_of_a_dependency_folder_to_that_end(serve):
    project = plant(serve.project, {"node_modules/made/.envrc": "planted", "node_modules/box/x": ""})
    (project / "node_modules/box/door").symlink_to(project / "node_modules/made")
    session = serve()
    for tool, source in (("move_file", "box/door"), ("move_file", "box"), ("copy_file", "box")):
        assert "dependency folder" in session.call(tool, source=f"node_modules/{source}", destination="out").text
    assert not session.call("move_file", source="node_modules/box", destination="node_modules/out").failed
    assert not os.path.lexists(project / "out")
