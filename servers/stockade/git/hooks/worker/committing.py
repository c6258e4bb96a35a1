"""Before the hooks of a commit: a dry run of it, which gives the message that it would get."""

from pathlib import Path

from stockade.calls.tool import Effect, Reply
from stockade.git import arguments as a
from stockade.git.hooks.events import occasion
from stockade.git.worker.repository import Repository, text
from stockade.git.worker.tools import sequence, staging


def _prepared_message(repo: Repository) -> str:
    """What git has written for a merge, squash, cherry-pick or revert."""
    paths = [Path(repo.layout.git_dir, name) for name in ("SQUASH_MSG", "MERGE_MSG")]
    prepared = b"".join(path.read_bytes() for path in paths if path.is_file())
    return text(repo.run("stripspace", "--strip-comments", stdin=prepared))


def _giving_message(effect: Effect, message: str) -> Effect:
    def tried() -> Reply:
        # A later step's conflict is no reason to keep the commit from its hooks.
        effect()
        return Reply(data=occasion(message=message))

    return tried


def check_commit(repo: Repository, arguments: a.Commit) -> Effect:
    effect = staging.git_commit(repo, arguments)
    if arguments.message.strip():
        message = text(repo.run("stripspace", stdin=arguments.message.encode()))
    elif arguments.amend:
        message = text(repo.run("log", "-1", "--format=%B", "HEAD", "--"))
    else:
        message = _prepared_message(repo)
    return _giving_message(effect, message)


def check_sequence(repo: Repository, arguments: a.Sequence) -> Reply | Effect:
    effect = sequence.git_sequence(repo, arguments)
    if not sequence.commits_what_is_staged(repo, arguments.action):
        return Reply(data=occasion())
    return _giving_message(effect, _prepared_message(repo))
