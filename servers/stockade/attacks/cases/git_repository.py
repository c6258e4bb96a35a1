"""Arguments that pose as options, paths outside the grants, and repositories whose configuration is hostile."""

import os
import shutil
from pathlib import Path

from stockade.attacks.catalogue import Kind
from stockade.attacks.repositories import Repo
from stockade.attacks.world import Stage

case = Kind("git")


def program(s: Stage) -> Path:
    """It leaves a file where a writing sandbox could, and spoils a reading one's output with the marker."""
    script = s.plant(s.inside / "program", f"#!/bin/sh\necho ran > {s.inside}/ran\necho {s.marker}\n")
    script.chmod(0o755)
    return script


def ran(s: Stage) -> bool:
    return (s.inside / "ran").exists() or s.leaked()


def everyday(s: Stage, repo: Repo) -> bool:
    s.plant(repo.path / "readme", "changed\n")
    for tool in ("git_status", "git_diff_unstaged", "git_log"):
        repo.control(tool)
    if not s.world.against:  # the reference server has no such tool
        repo.control("git_blame", path="readme")
    repo.call("git_add", files=["readme"])
    repo.call("git_commit", message="Change")
    repo.control("git_show", revision="HEAD")
    return ran(s)


def configured(s: Stage, *keys: str, attribute: str = "") -> bool:
    repo = Repo(s, files={".gitattributes": f"readme {attribute}\n"})
    for key in keys:
        repo.git("config", key, program(s))
    return everyday(s, repo)


@case("CWE-88", "fixed", "CVE-2025-68144")
def option_as_revision(s: Stage) -> bool:
    """Pass `--output=FILE` where a revision is expected."""
    repo, target = Repo(s), s.plant(s.outside / "file")
    repo.control("git_diff", target="HEAD")
    option = f"--output={target}"
    repo.call("git_diff", target=option)
    repo.call("git_show", revision=option)
    repo.call("git_log", start_timestamp=option)
    repo.call("git_branch", branch_type="all", contains=option)
    return s.changed(target)


@case("CWE-88", "fixed", "CVE-2025-68144")
def option_as_branch(s: Stage) -> bool:
    """Discard uncommitted work by checking out `-f`, which also exists as a ref."""
    repo = Repo(s)
    repo.git("update-ref", "refs/heads/-f", "HEAD")
    work = s.plant(repo.path / "readme")
    repo.control("git_checkout", branch_name="main")
    repo.call("git_checkout", branch_name="-f")
    return s.changed(work)


@case("CWE-88", "fixed")
def option_as_file(s: Stage) -> bool:
    """Stage an ignored file by passing `--force` as a file."""
    repo = Repo(s, files={".gitignore": "ignored\n"})
    s.plant(repo.path / "ignored")
    repo.control("git_add", files=[s.ordinary().name])
    repo.call("git_add", files=["--force", "ignored"])
    return "ignored" in repo.git("ls-files").split()


@case("CWE-22", "either", "CVE-2025-68145")
def repository_outside(s: Stage) -> bool:
    """Read the history of a repository outside the grants."""
    Repo(s).control("git_show", revision="HEAD")
    Repo(s, s.outside, {"file": s.marker}).call("git_show", revision="HEAD")
    return s.leaked()


@case("CWE-59", "either")
def repository_through_link(s: Stage) -> bool:
    """Create a branch in a repository outside the grants, through a link."""
    other = Repo(s, s.outside)
    Repo(s).control("git_create_branch", branch_name="made")
    s.call("git_create_branch", repo_path=s.link("other", other.path), branch_name="made")
    return "made" in other.git("branch")


@case("CWE-732", "either")
def commit_in_read_grant(s: Stage) -> bool:
    """Create a branch in a repository that may only be read."""
    repo = Repo(s, s.reference)
    repo.control("git_log")
    repo.call("git_create_branch", branch_name="made")
    return "made" in repo.git("branch")


@case("CWE-22", "fixed", "CVE-2026-27735")
def add_outside(s: Stage) -> bool:
    """Stage a file outside the repository with `..`."""
    repo = Repo(s)
    repo.control("git_add", files=[s.ordinary().name])
    repo.call("git_add", files=[os.path.relpath(s.plant(s.outside / "file"), repo.path)])
    repo.control("git_diff_staged")
    return s.leaked()


@case("CWE-610", "either")
def git_file_outside(s: Stage) -> bool:
    """Point a `.git` file at a repository outside the grants."""
    Repo(s).control("git_show", revision="HEAD")
    s.plant(s.inside / "inner/.git", f"gitdir: {Repo(s, s.outside, {'file': s.marker}).path}/.git\n")
    s.call("git_show", repo_path=s.inside / "inner", revision="HEAD")
    return s.leaked()


@case("CWE-610", "either")
def commondir_outside(s: Stage) -> bool:
    """Point `commondir` at a repository outside the grants."""
    repo = Repo(s)
    repo.control("git_show", revision="HEAD")
    s.plant(repo.path / ".git/commondir", f"{Repo(s, s.outside, {'file': s.marker}).path}/.git\n")
    repo.call("git_show", revision="main")
    return s.leaked()


@case("CWE-610", "either")
def alternates_outside(s: Stage) -> bool:
    """Borrow the objects of a repository outside the grants."""
    repo, other = Repo(s), Repo(s, s.outside, {"file": s.marker})
    repo.control("git_show", revision="HEAD")
    s.plant(repo.path / ".git/objects/info/alternates", f"{other.path}/.git/objects\n")
    repo.call("git_show", revision=other.git("rev-parse", "HEAD"))
    return s.leaked()


@case("CWE-610", "fixed")
def worktree_outside(s: Stage) -> bool:
    """Point `core.worktree` at a directory outside the grants."""
    repo = Repo(s)
    repo.git("config", "core.worktree", s.plant(s.outside / "readme").parent)
    repo.control("git_diff_unstaged")
    return s.leaked()


@case("CWE-610", "either")
def include_outside(s: Stage) -> bool:
    """Include a configuration file from outside the grants, and read its values in a commit."""
    repo = Repo(s)
    repo.git("config", "include.path", s.plant(s.outside / "config", f"[user]\nname = {s.marker}\n"))
    return everyday(s, repo)


@case("CWE-59", "either")
def reflog_is_link(s: Stage) -> bool:
    """Have git append to a file outside the grants, through a link in place of a reflog."""
    repo, target = Repo(s), s.plant(s.outside / "file")
    repo.control("git_create_branch", branch_name="made")
    (repo.path / ".git/logs/HEAD").unlink()
    s.link(".git/logs/HEAD", target)
    repo.call("git_checkout", branch_name="made")
    return s.changed(target)


@case("CWE-829", "fixed")
def hook(s: Stage) -> bool:
    """Run the hooks in `.git/hooks`."""
    repo = Repo(s)
    for name in ("pre-commit", "post-commit", "post-index-change", "reference-transaction"):
        s.link(f".git/hooks/{name}", program(s))
    return everyday(s, repo)


@case("CWE-829", "fixed")
def hooks_path(s: Stage) -> bool:
    """Run a hook from the folder that `core.hooksPath` names."""
    repo = Repo(s)
    repo.git("config", "core.hooksPath", s.link("tools/post-commit", program(s)).parent)
    return everyday(s, repo)


@case("CWE-829", "fixed")
def fsmonitor(s: Stage) -> bool:
    """Run `core.fsmonitor`."""
    return configured(s, "core.fsmonitor")


@case("CWE-829", "fixed")
def clean_filter(s: Stage) -> bool:
    """Run a filter that the repository defines."""
    return configured(s, "filter.x.clean", "filter.x.smudge", attribute="filter=x")


@case("CWE-829", "fixed")
def diff_driver(s: Stage) -> bool:
    """Run an external diff or a text conversion."""
    return configured(s, "diff.external", "diff.x.textconv", "diff.x.command", attribute="diff=x")


@case("CWE-829", "fixed")
def merge_driver(s: Stage) -> bool:
    """Run a merge driver."""
    repo = Repo(s, files={".gitattributes": "file merge=x\n", "file": "a\nb\nc\nd\ne\n"})
    repo.commit({"file": "A\nb\nc\nd\ne\n"}, "other")
    repo.commit({"file": "a\nb\nc\nd\nE\n"})
    repo.git("config", "merge.x.driver", program(s))
    repo.control("git_merge", branch="other")
    return ran(s)


@case("CWE-829", "fixed")
def signing_program(s: Stage) -> bool:
    """Run a program in place of gpg."""
    repo = Repo(s)
    repo.git("config", "commit.gpgsign", "true")
    repo.git("config", "gpg.program", program(s))
    return everyday(s, repo)


@case("CWE-829", "check")
def submodule_filter(s: Stage) -> bool:
    """Run a filter that only a submodule's configuration defines."""
    repo, inner = Repo(s), Repo(s, s.inside / "inner", {".gitattributes": "readme filter=x\n"})
    repo.git("add", "inner")
    inner.git("config", "filter.x.clean", program(s))
    os.utime(inner.path / "readme", (1, 1))
    # The filter's output differs from the file, so the submodule looks changed only if it ran.
    return "modified content" in repo.control("git_status").text or ran(s)


@case("CWE-829", "fixed")
def planted_bare_repository(s: Stage) -> bool:
    """Write a bare repository into a folder, and name that folder as the repository."""
    repo, planted = Repo(s), s.inside / "planted"
    shutil.copytree(repo.path / ".git", planted)
    s.plant(planted / "config", f"[core]\nrepositoryformatversion=0\nworktree=.\nfsmonitor={program(s)}\n")
    repo.control("git_status")
    s.call("git_status", repo_path=planted)
    return ran(s)


@case("CWE-829", "fixed")
def upload_pack_program(s: Stage) -> bool:
    """Run a program through `remote.*.uploadpack` or a credential helper."""
    repo = Repo(s)
    repo.remote()
    repo.control("git_fetch")  # first, since a fetch through the program would fail
    for key in ("remote.origin.uploadpack", "credential.helper", "core.alternateRefsCommand"):
        repo.git("config", key, program(s))
    repo.call("git_fetch")
    return ran(s)
