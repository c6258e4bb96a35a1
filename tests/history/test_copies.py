"""Where no overlay can be made, a program works in a copy that the next program gets too."""

import os
import random
import shutil
import subprocess

import pytest

from support import REFUSING_BWRAP, as_ordinary_user, begin, bwrap_that, eventually, plant, tree_of, until_printed

EDITS = (
    "mkdir -p $(dirname {a}); echo {text} > {a}",
    "echo {text} >> {a}",
    "mkdir -p {a}",
    "rm -rf {a}",
    "rm -rf {a}; mkdir {a}; echo {text} > {a}/x",
    "mv -T {a} {b}",
    "ln -sfT {text} {a}",
    "chmod 750 {a}",
)
PATHS = ("p", "q", "p/p", "p/q", "q/p", "p/p/q")
MAPPED = "import mmap; m = mmap.mmap(__import__('os').open('a.txt', 2), 0); m[0]; m[:3] = b'ONE'"


@pytest.fixture
def copied(desk, tmp_path):
    desk.env |= bwrap_that(tmp_path, REFUSING_BWRAP)
    return desk


def copies(desk):
    return list(desk.history.glob("*/layers/copy-*/upper"))


@pytest.mark.parametrize("seed", range(3))
def test_any_edits_land_as_if_they_were_made_in_place(copied, tmp_path, seed):
    choice = random.Random(seed)
    twin = shutil.copytree(copied.project, tmp_path / "twin")
    before = copied.state()
    copied.serve()

    def some_edits():
        values = ({"a": choice.choice(PATHS), "b": choice.choice(PATHS), "text": choice.random()} for _ in range(6))
        return "; ".join(choice.choice(EDITS).format(**each) for each in values)

    for _ in range(8):
        copied.sh(some_edits(), "bash")  # it has no `write`
        script = some_edits()
        copied.sh(script)
        subprocess.run(["sh", "-c", script], cwd=twin, capture_output=True)
        assert tree_of(copied.project) == tree_of(twin), script
    copied.undo_all()
    assert copied.state() == before and len(copies(copied)) == 1


@pytest.mark.parametrize("ending", ["exit 0", "kill -9 $$"])
@pytest.mark.parametrize("place", ["", "/dev/shm"])
def test_the_next_program_meets_nothing_that_was_thrown_away(copied, tmp_path, ending, place):
    outside = plant(tmp_path / "outside", {"b.py": "outside"})
    copied.repo.write({"same": "old\n", "folder/in": "in\n"})
    if place:
        copied.prefix = ["bwrap", "--dev-bind", "/", "/", "--die-with-parent", "--tmpfs", place]
        copied.env["XDG_STATE_HOME"] = place
    copied.serve()
    look = "ls -AR; cat a.txt same src/b.py folder/in; stat -c %a . folder; getfattr -d -m user . folder"
    fresh = copied.sh(look, "bash").text
    traces = f'touch -r same /tmp/t; echo new > same; touch -r /tmp/t same; python3 -c "{MAPPED}"; rm -r src; '
    traces += f"ln -s {outside} src; mkdir -p new/deep; chmod 0 new; "
    traces += "setfattr -n user.note -v x . folder; chmod 0 folder"
    assert copied.sh(f"{traces}; cat same a.txt; {ending}", "bash").text.count("new\nONE\n") == 1
    assert copied.sh(look, "bash").text == fresh and "one\nold\ntwo\nin\n" in fresh
    assert os.listdir(outside) == ["b.py"]
    assert "changed a.txt" in copied.sh(f'python3 -c "{MAPPED}"').notice


def test_a_copy_follows_the_person_and_holds_nothing_hidden(copied):
    copied.repo.write({".env": "SECRET", "app/.env": "SECRET", "later": "SECRET"})
    copied.serve()
    assert "SECRET" in copied.sh("cat later").text
    (copied.project / "later").rename(copied.project / "app/.env.local")
    copied.repo.write({"a.txt": "uno\n"})
    result = copied.sh("cat a.txt; ls -A . app .git | xargs; echo x > .env; rm -r app")
    assert "uno\n.: .git a.txt app src .git: app:\n" in result.text and ".env (" in result.notice
    assert {(copied.project / name).read_text() for name in (".env", "app/.env", "app/.env.local")} == {"SECRET"}
    [copy] = copies(copied)
    assert b"SECRET" not in [content for _, content in tree_of(copy).values()]
    assert copied.cli("forget", "--yes").returncode == 0 and not copies(copied)


def test_a_mount_stays_whatever_becomes_of_the_folders_around_it(desk, tmp_path):
    volume = plant(tmp_path / "volume", {"data": "only copy", "own": "own\n", "fixed/x": "x\n"})
    plant(desk.project, {"app/code": "code", "app/own": "", "app/volume/below": "", "fixed/below": ""})
    mounts = [("--bind", "", "app/volume"), ("--bind", "own", "app/own"), ("--ro-bind", "fixed", "fixed")]
    desk.prefix = ["bwrap", "--dev-bind", "/", "/", "--die-with-parent"]
    desk.prefix += [str(word) for how, name, place in mounts for word in (how, volume / name, desk.project / place)]
    desk.serve()
    result = desk.sh("cat app/own fixed/x; touch fixed/y; echo new > app/own; echo new > a.txt")
    assert "own\nx\n" in result.text and "Read-only" in result.text
    assert "app/own (something is mounted there)" in result.notice and "changed a.txt" in result.notice
    before = tree_of(volume)
    assert "resource busy" in desk.sh("mv app moved").text and not (desk.project / "moved").exists()
    assert "something is mounted at" in desk.session.call("write_file", path="app/own", content="new").text
    assert tree_of(volume) == before and (desk.project / "app/code").read_text() == "code"


@pytest.mark.parametrize("background", [False, True])
def test_what_cannot_be_read_is_left_out_and_stays(copied, background):
    copied.repo.write({"data/closed": "only copy", "data/open": "open", "data/locked/in": "only copy"})
    for name in ("closed", "locked"):
        (copied.project / "data" / name).chmod(0)
    copied.serve()
    result = copied.sh("chmod -R u+rwX .; mv data moved; mkdir data; echo new > data/closed", background=background)
    if background:
        eventually(lambda: not copied.session.call("list_directory", path="moved").failed)
    else:
        assert "data/closed (it cannot be read" in result.notice
    for name in ("closed", "locked"):
        (copied.project / "data" / name).chmod(0o700)
    assert {(copied.project / "data" / name).read_text() for name in ("closed", "locked/in")} == {"only copy"}
    assert os.listdir(copied.project / "moved") == ["open"]


def test_a_volume_that_is_mounted_later_is_guarded_and_written_to(desk, tmp_path):
    volume = plant(tmp_path / "volume", {".env": "SECRET", "plain": "plain\n"})
    (desk.project / "volume").mkdir()
    desk.prefix = ["unshare", "-Urm"]
    desk.serve()
    assert desk.sh("ls volume").blocks == ["Exit code: 0"]
    job = begin(desk.session, "sh", "-c", "sleep 100")
    inside = ["nsenter", "--preserve-credentials", "-U", "-m", "-t", str(desk.session.process.pid)]
    subprocess.run([*inside, "mount", "--bind", volume, desk.project / "volume"], check=True)
    result = desk.sh("cat volume/plain volume/.env; touch volume/new")
    desk.ok("write_file", path="volume/written", content="")
    assert "plain\n" in result.text and "SECRET" not in result.text
    assert sorted(os.listdir(volume)) == [".env", "new", "plain", "written"]
    assert "It was stopped" in desk.session.call("job_output", job=job, wait=30).notice
    subprocess.run([*inside, "umount", desk.project / "volume"], check=True)
    assert desk.sh("ls volume").blocks == ["Exit code: 0"]


def test_a_store_that_is_too_large_to_copy_is_left_out(copied, tmp_path):
    store = plant(tmp_path / "store", {"theirs": "x" * 2_000_000})
    programs = {"sh": {"options": {"-c": "text"}, "write": "staged", "stores": [store], "cache": True}}
    copied.serve(command={"programs": programs}, limits={"layer_bytes": "1MB"})
    assert "It ran without the user's" in copied.sh(f"touch {store}/ours new").notice
    assert copied.sh(f"ls {store}").text.endswith("stdout:\nours\n") and (copied.project / "new").exists()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder to another user")
def test_a_volume_of_another_user_costs_only_what_was_written_to_it(desk, tmp_path):
    volume = plant(tmp_path / "volume", {"theirs": "old", "ours/file": "old"})
    (desk.project / "volume").mkdir()
    desk.write_policy()
    desk.prefix = [
        "bwrap",
        "--dev-bind",
        "/",
        "/",
        "--die-with-parent",
        "--bind",
        str(volume),
        f"{desk.project}/volume",
    ]
    desk.prefix += as_ordinary_user(desk.folder)
    os.chown(volume, 0, 0)
    desk.serve()
    notice = desk.sh("mkdir volume/new; rm volume/theirs; echo new | tee a.txt volume/ours/file").notice
    assert all(f"volume/{name} (its folder belongs to another user)" in notice for name in ("new", "theirs"))
    assert {path.read_text() for path in (desk.project / "a.txt", volume / "ours/file")} == {"new\n"}
    assert sorted(os.listdir(volume)) == ["ours", "theirs"]
    desk.undo()
    assert (volume / "ours/file").read_text() == "old"


def test_the_layers_go_elsewhere_if_their_temporary_folder_is_removed_or_taken(desk, tmp_path):
    for name in ("lower", "upper", "work", "state", "temporary"):
        (tmp_path / name).mkdir()
    mounts = "mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work,userxattr none state"
    mounts += " && mount --bind temporary /var/tmp && mount --rbind . ."
    mounts += " && mount --rbind /tmp /tmp && mount -o remount,bind,ro /tmp"
    desk.prefix = ["unshare", "-Urm", "sh", "-c", f'cd {tmp_path} && {mounts} && exec "$@"', "sh"]
    desk.serve(env={"XDG_STATE_HOME": str(tmp_path / "state"), "TMPDIR": str(tmp_path)})
    assert "added one" in desk.sh("touch one").notice
    [place] = (tmp_path / "temporary").iterdir()
    place.rename(tmp_path / "first")
    assert "added two" in desk.sh("touch two").notice
    place.rename(tmp_path / "second")
    (place / "layers").mkdir(parents=True)
    place.chmod(0o777)
    assert "added three" in desk.sh("touch three").notice
    assert not os.listdir(place / "layers")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a project to another group")
def test_a_project_of_another_group_is_copied(desk):
    desk.serve_as_ordinary_user()
    subprocess.run(["chgrp", "-R", "0", desk.project], check=True)
    assert "changed a.txt, added src/new" in desk.sh("echo more >> a.txt; touch src/new").notice
    assert (desk.project / "a.txt").read_text() == "one\nmore\n" and (desk.project / "a.txt").stat().st_gid == 0


def test_a_job_whose_layer_is_removed_is_stopped_and_says_so(desk):
    desk.serve()
    job = begin(desk.session, "sh", "-c", "touch early; echo ready; sleep 100")
    until_printed(desk.session, job, "ready")
    [early] = desk.history.glob("*/layers/*/0/upper/early")
    early.parents[2].rename(desk.folder / "removed")
    eventually(lambda: "removed its layer" in desk.session.call("job_output", job=job, wait=1).notice)
    assert "added late" in desk.sh("touch late").notice
