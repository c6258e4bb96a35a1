"""Keeping git-lfs from expanding a forged pointer, which would write a hidden file's content to a visible path."""

import os
import shlex
from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from stockade.calls.text import lines_of
from stockade.calls.tool import Effect, Reply
from stockade.git.worker.formats import listed
from stockade.git.worker.lfs_pointers import hidden_objects, object_path
from stockade.git.worker.repository import Repository
from stockade.guards import git_config
from stockade_policy.paths import join

# A smudge filter that wraps git-lfs. It checks the exact text that git-lfs would get, since a merge may have assembled
# that. A pointer to a hidden file's object stays a pointer, unless its path ($1) is hidden too.
_SCRIPT = r"""#!/bin/sh
here=${0%/*}
cat >"$here/pointer" || exit 1
grep -qaFf "$here/oids" "$here/pointer"
if [ $? = 1 ] || { [ "$1" = "$(printf %s "$1" | tr -d '\n')" ] && grep -qaxFe "$1" "$here/hidden"; }; then
    exec sh "$here/smudge" "$1" <"$here/pointer"
fi
printf '%s\0' "$1" >>"$here/withheld"
exec cat "$here/pointer"
"""


def with_pointer_check(repo: Repository, effect: Effect) -> Effect:
    """Install the checking filter if the change could expand a hidden file's object, and report what it withheld."""
    common_dir = repo.layout.common_dir
    stores = [common_dir, *map(os.path.dirname, repo.layout.alternates)]  # git-lfs looks in each
    writes_files = repo.intent.other_tree or (repo.job.layer and repo.job.layer.has_work_tree)
    if not writes_files or not any(os.path.isdir(join(store, "lfs/objects")) for store in stores):
        return effect
    if "lfs" not in repo.config.filters:
        return effect
    hidden = hidden_objects(repo)
    oids = [oid for oid in hidden if any(os.path.exists(object_path(store, oid)) for store in stores)]
    if not oids:
        return effect
    withheld = _filter_through_script(repo, oids, hidden.values())

    def with_notice() -> Reply:
        reply = effect()
        if not (paths := os.fsdecode(withheld.read_bytes()).split("\0")[:-1]):
            return reply
        notice = f"Left as LFS pointers, since their content is a hidden file's: {listed(set(paths))}."
        return replace(reply, notice=lines_of(reply.notice, notice))

    return with_notice


def _filter_through_script(repo: Repository, oids: list[str], known: Iterable[str]) -> Path:
    """Make git smudge through `_SCRIPT`. Returns the file in which that lists the paths left as pointers."""
    settings = repo.config.settings
    # Hidden paths may get their content, since no hidden file lands unless the person agrees.
    hidden = {path for path in (*known, *repo.run_fields("ls-files", "-z")) if "\n" not in path and repo.hidden(path)}
    folder = repo.scratch_folder("lfs-guard")
    (folder / "oids").write_text("".join(f"{oid}\n" for oid in oids))
    (folder / "hidden").write_bytes(os.fsencode("".join(f"{path}\n" for path in hidden)))
    smudge = git_config.get(settings, "filter.lfs.smudge", "git-lfs smudge -- %f")
    (folder / "smudge").write_text(smudge.replace("%f", '"$1"'))
    (folder / "guard").write_text(_SCRIPT)
    (folder / "withheld").touch()
    kept = [(key, value) for key, value in settings if key != "filter.lfs.process"]
    kept.append(("filter.lfs.clean", git_config.get(settings, "filter.lfs.clean", "git-lfs clean -- %f")))
    kept.append(("filter.lfs.smudge", f"sh {shlex.quote(str(folder / 'guard'))} %f"))
    repo.use_settings(kept)
    return folder / "withheld"
