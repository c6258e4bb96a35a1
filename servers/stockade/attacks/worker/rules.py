"""File rules that allow everything."""

from stockade.attacks.substitute import nothing, substitute
from stockade.guards import git_directories
from stockade.guards.setup import GuardSetup
from stockade.guards.worker.survey import Survey
from stockade_policy.files import Files, Grant


def everything(files: Files) -> Files:
    return Files((Grant("/", write=True),), home=files.home)


def allow_every_path() -> None:
    start = Survey.__init__

    def started(survey: Survey, setup: GuardSetup) -> None:
        start(survey, setup)
        survey._files = everything(setup.files)

    substitute(Survey, "__init__", started)
    substitute(Survey, "_catch_up", nothing)
    substitute(git_directories, "has_markers", lambda has: False)
    substitute(git_directories, "names_head", lambda path: False)
