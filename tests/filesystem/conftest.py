import pytest

from support import connect, write_policy


@pytest.fixture(scope="session")
def _shared(tmp_path_factory):
    root = tmp_path_factory.mktemp("files")
    for name in ("one", "two"):
        (root / name).mkdir()
    with connect("filesystem", "--policy", write_policy(root, files={"write": ["one", "two"]})) as session:
        yield root, session


@pytest.fixture
def fs(_shared):
    return _shared[1]


@pytest.fixture
def here(_shared, tmp_path):
    """A new folder in the first grant."""
    (folder := _shared[0] / "one" / tmp_path.name).mkdir()
    return folder
