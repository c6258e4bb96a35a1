"""The command server's worker. It finds what a command's names really lead to, and scans the grants."""

import os

from msgspec.structs import replace

from stockade.calls.text import accent_forms
from stockade.calls.tool import Failure, require
from stockade.command.tools import COPY_INDEXES, FILTER_GIT, RESOLVE, FilteredGit, Indexes, Names, Resolved
from stockade.command.worker import indexes
from stockade.guards.facts import with_facts
from stockade.guards.worker.survey import Survey
from stockade.programs.worker import main as changes
from stockade_policy.files import Files, decide_path
from stockade_policy.programs import argument_path, files_for, grant_of, search_path_for
from stockade_sandbox.bwrap import SYSTEM_PATH


def resolve(context: changes.Context, names: Names) -> Resolved:
    survey = context.survey
    names = replace(names, directory=next(filter(os.path.isdir, accent_forms(names.directory)), names.directory))
    directory = os.path.realpath(names.directory)
    check_names(survey, names, directory)
    if not os.path.isdir(directory):
        raise Failure(f"{names.directory} is not a directory.")
    grant = grant_of(survey.setup.files, directory)
    search = [*search_path_for(names.program, grant, names.rule.path), *SYSTEM_PATH.split(":")]
    if not (executable := _which(names.program, search)):
        rule = f"command.programs.{names.key}"
        raise Failure(f"{names.program} is not found in {':'.join(search)}. The user can set {rule}.path.")
    return Resolved(directory, executable)


def check_names(survey: Survey, names: Names, directory: str) -> None:
    if names.directory != "/" or survey.setup.files.grants:  # with no grant, a program runs at the top
        _require_readable(survey.files, "/", names.directory)
    if names.paths:
        grant = grant_of(survey.setup.files, directory)
        own = files_for(survey.setup.files, grant, names.rule)
        files = with_facts(own, survey.facts)
        for word in names.paths:
            _require_readable(files, directory, word)


def _require_readable(files: Files, directory: str, word: str) -> None:
    """Refuse unless both the path as it is spelt and the path that it resolves to may be read."""
    real = os.path.realpath(os.path.join(directory, word))
    for path in (argument_path(files, directory, word), real):
        require(decide_path(files, path, "read", os.path.isdir(real)))


def _which(program: str, search: list[str]) -> str | None:
    """Return the program's path in the first folder that has it.

    A link counts even if it leads out of this sandbox. Otherwise the system's program would run in its place.
    """
    for folder in search:
        path = os.path.join(folder, program)
        if os.path.islink(path) or (os.path.isfile(path) and os.access(path, os.X_OK)):
            return path
    return None


def copy_indexes(context: changes.Context, wanted: Indexes) -> list[str]:
    return indexes.copy(context.survey.setup.git, wanted)


def filter_git(context: changes.Context, wanted: FilteredGit) -> dict[str, str]:
    from stockade.command.worker import filtered_git  # most policies need none of git's code

    return filtered_git.build(context.survey.setup, wanted)


def main() -> None:
    changes.main(RESOLVE.handled_by(resolve), COPY_INDEXES.handled_by(copy_indexes), FILTER_GIT.handled_by(filter_git))
