"""The dry run of a commit that comes before its hooks, and returns the message that the commit would get."""

from pathlib import Path

from stockade.calls.tool import Effect, Reply
from stockade.git import arguments as a
from stockade.git.hooks.events import reply_data
from stockade.git.worker.formats import text
from stockade.git.worker.repository import Repository
from stockade.git.worker.tools import sequence, staging


def _prepared_message(repo: Repository) -> str:
    """Return the message that git has prepared for a merge, squash, cherry-pick or revert."""
    paths = [Path(repo.layout.git_dir, name) for name in ("SQUASH_MSG", "MERGE_MSG")]
    prepared = b"".join(path.read_bytes() for path in paths if path.is_file())
    return text(repo.run("stripspace", "--strip-comments", stdin=prepared))


def _reporting_message(effect: Effect, message: str) -> Effect:
    def tried() -> Reply:
        # The effect's reply is ignored: a conflict in a later step must not keep this commit's hooks from running.
        effect()
        return Reply(data=reply_data(message=message))

    return tried


def check_commit(repo: Repository, arguments: a.Commit) -> Effect:
    effect = staging.git_commit(repo, arguments)
    if arguments.message.strip():
        message = text(repo.run("stripspace", stdin=arguments.message.encode()))
    elif arguments.amend:
        message = text(repo.run("log", "-1", "--format=%B", "HEAD", "--"))
    else:
        message = _prepared_message(repo)
    return _reporting_message(effect, message)


def check_sequence(repo: Repository, arguments: a.Sequence) -> Reply | Effect:
    effect = sequence.git_sequence(repo, arguments)
    if not sequence.commits_what_is_staged(repo, arguments.action):
        return Reply(data=reply_data())
    return _reporting_message(effect, _prepared_message(repo))
