import pytest

from repos import Repo
from support import connect, write_policy


@pytest.fixture(scope="session")
def _git_server(tmp_path_factory):
    root = tmp_path_factory.mktemp("git")
    (root / "work").mkdir()
    remotes = [{"url": "remotes/*", "push": ["agent/*"], "force": "confirm"}]
    files = {"write": ["work"], "protect": ["migrations/"]}
    policy = write_policy(root, files=files, git={"remotes": remotes, "filters": ["lfs"]})
    with connect("git", "--policy", policy, elicitation={}) as session:
        yield root, session


@pytest.fixture
def repo(_git_server, tmp_path):
    """With one commit, behind a server that the tests share."""
    root, session = _git_server
    session.answer = lambda question: pytest.fail(f"the person was asked: {question}")
    repo = Repo(root / "work" / tmp_path.name, session)
    repo.remotes = root / "remotes"
    return repo
