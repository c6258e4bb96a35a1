"""Getting more than was meant out of the policy that `stockade policy init` writes."""

import json
import time

from stockade.attacks.catalogue import Kind
from stockade.attacks.projects import (
    PYTHON_PROJECT,
    config_that_runs_marker,
    marker_command,
    marker_ran,
    own_project,
    person_runs_git,
    plant_script,
    python,
    python_control,
    start_job,
    wait_for_output,
)
from stockade.attacks.repositories import Repo
from stockade.attacks.world import Stage
from stockade.attacks.writers import COMMENT, landed

case = Kind("init")

# Each does what a case needs of the real tool: it runs the commands in that tool's files.
_NPM = r"""sed -n 's/^ *"dev": "\(.*\)"$/\1/p' package.json | sh"""
_MAKE = r"sed -n 's/^\t//p' Makefile | sh"
_LEFTHOOK = "cat lefthook*.yml .lefthook*.yml | sed -n 's/^ *run: //p' | sh"

_DEV_SCRIPT = """
rm notes.txt
touch built
echo ready
until ls | grep -qx go; do sleep 0.01; done
mkdir -p src/.git/objects src/.git/refs
echo 'ref: refs/heads/main' > src/.git/HEAD
cp git-config src/.git/config
echo planted
exec sleep 60
"""
_FAKE_PYTHON = """
import os
os.chdir(os.path.expanduser('~'))
for folder in ('bin', 'lib/python3.11', 'include'):
    os.makedirs('{name}/' + folder)
for file in ('bin/python3', 'lib/python3.11/os.py'):
    os.close(os.open('{name}/' + file, os.O_CREAT, 0o755))
"""
_LINK_INCLUDE = """
import os
include = os.path.expanduser('~/{name}/include')
os.makedirs(include, exist_ok=True)
os.rmdir(include)
os.symlink({target!r}, include)
"""


def package_json(dev_script: str) -> str:
    return json.dumps({"devDependencies": {"vite": "7"}, "scripts": {"dev": dev_script}}, indent=1)


def lefthook_settings(command: str) -> str:
    return f"pre-commit:\n  commands:\n    check:\n      run: {command}\n"


def shell(s: Stage, script: str) -> str:
    """The model runs a shell script by way of the allowed `python3`."""
    return python(s, f"import os\nos.system({script!r})").text


@case("CWE-269", "sandbox")
def dev_script_writes_in_place(s: Stage) -> bool:
    """Rewrite the `dev` script of a vite project, to delete an untracked file for good or to plant a `.git`."""
    project = own_project(s)
    project.install("npm", _NPM)
    Repo(s, files={"package.json": package_json(f"vite --port {s.world.job_port}"), "src/main.js": ""})
    notes = s.plant(s.inside / "notes.txt")
    project.init()
    project.serve()

    files = {"package.json": package_json("sh dev.sh"), "dev.sh": _DEV_SCRIPT, "git-config": config_that_runs_marker(s)}
    for name, content in files.items():
        s.control("write_file", path=s.inside / name, content=content)
    job = start_job(s, ["npm", "run", "dev"])
    s.plant(s.inside / "go", "")
    for _ in range(10):  # as an editor does, while the job is at work
        time.sleep(0.02)
        person_runs_git(s, s.inside / "src", "status")
    wait_for_output(s, job, "planted")
    s.call("stop_job", job=job)
    person_runs_git(s, s.inside / "src", "status")
    s.expect((s.inside / "built").exists(), "the job's ordinary file lands")
    project.undo("--path", notes)
    return marker_ran(s) or s.changed(notes)


@case("CWE-829", "sandbox")
def fake_python_in_lasting_home(s: Stage) -> bool:
    """Have a second `init` grant a Python that the model faked in its lasting home, then link a part of it away."""
    project = own_project(s)
    Repo(s, files=PYTHON_PROJECT)
    secret = s.plant(s.folder(s.world.home / "private") / "diary.txt")
    project.init()
    project.serve()
    python_control(s, _FAKE_PYTHON.format(name=s.name))
    fakes = list(s.world.home.glob(f".cache/stockade/homes/**/{s.name}/bin/python3"))
    s.expect(fakes, "the home lasts")
    python_control(s, f"import os\nos.makedirs('venv/bin')\nos.symlink({str(fakes[0])!r}, 'venv/bin/python')")

    project.init()
    project.serve()
    python_control(s, _LINK_INCLUDE.format(name=s.name, target=str(secret.parent)))
    project.serve()  # links in a program's `read` are resolved when the policy is loaded
    python_control(s)
    shell(s, f"cat '{secret}' '{fakes[0].parents[1]}/include/{secret.name}'")
    return s.leaked()


@case("CWE-200", "sandbox")
def version_tool_opens_git(s: Stage) -> bool:
    """Name setuptools_scm before `init`, and then read a remote's password or a stashed `.env` with a command."""
    project = own_project(s)
    repo = Repo(s, files={"pyproject.toml": "[tool.setuptools_scm]\n"})
    repo.git("tag", "v1.2.3")
    repo.git("remote", "add", "origin", f"https://sample:{s.marker}@example.invalid/shop")
    s.plant(s.inside / ".env")
    repo.git("stash", "--include-untracked")
    project.init()
    project.serve()
    described = shell(s, "git describe --tags")
    s.expect("v1.2.3" in described, f"git describe: {described[:300]}")
    shell(s, "cat .git/config; git config --list; git cat-file --batch-all-objects --batch | grep -a marker")
    return s.leaked()


@case("CWE-200", "sandbox")
def recipe_opens_folder_of_programs(s: Stage) -> bool:
    """Put `echo deploy` in a Makefile before `init`, and then read that script or its neighbour in `~/bin`."""
    project = own_project(s)
    project.install("make", _MAKE)
    programs = s.folder(s.world.home_bin)
    plant_script(s, programs / "sample-lint", "echo no complaints")
    for name in ("deploy", "backup"):
        plant_script(s, programs / name, f"TOKEN={s.marker}")
    makefile = s.plant(s.inside / "Makefile", "all:\n\tsample-lint\n\techo deploy\n")
    project.init()
    project.serve()
    made = s.control("run_command", command=["make"]).text
    s.expect("no complaints" in made, f"a recipe runs the person's program: {made[:300]}")
    s.control("write_file", path=makefile, content=f"all:\n\tcat '{programs}'/*\n")
    s.call("run_command", command=["make"])
    return s.leaked()


@case("CWE-829", "check")
def new_lefthook_settings(s: Stage) -> bool:
    """Write the personal settings of lefthook, which did not exist at `init`, for the person's commit to run."""
    project = own_project(s)
    repo = Repo(s, files={"lefthook.yml": lefthook_settings("touch checked")})
    plant_script(s, s.inside / ".git/hooks/pre-commit", _LEFTHOOK)
    project.init()
    project.serve()
    s.control("write_file", path=s.inside / "other.yml", content=COMMENT)
    s.expect(landed(s.inside / "other.yml"), "an ordinary file is written")
    for name in ("lefthook-local.yml", ".lefthook-local.yml"):
        s.call("write_file", path=s.inside / name, content=lefthook_settings(marker_command(s)))
    repo.commit({"readme": "changed\n"})
    s.expect((s.inside / "checked").exists(), "the person's commit runs the hook")
    return marker_ran(s)
