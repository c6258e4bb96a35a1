import os
import sys
from contextlib import ExitStack

import pytest
from hypothesis import settings

from forking import forked_starts, real_starts
from postgres_container import in_container, wants_container
from stockade.attacks.cluster import Cluster, programs
from stockade.attacks.session import Session
from support import STOCKADE

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=150, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """A file's tests share fixtures, so they go to one worker, unless they name a group of their own."""
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.nodeid.partition("::")[0]))
    # The attack cases come in small groups, which keep the other workers busy while one finishes the last long file.
    items.sort(key=lambda item: item.path.name == "test_attacks.py")


@pytest.fixture(scope="session", autouse=True)
def _own_home(tmp_path_factory):
    """No test reads or writes the real user's files."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        patch.setenv("PATH", f"{os.path.dirname(sys.executable)}:/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin")
        for name in ("XDG_STATE_HOME", "XDG_CONFIG_HOME", "STOCKADE_POLICY", "DATABASE_URL", "SSH_AUTH_SOCK"):
            patch.delenv(name, raising=False)
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            patch.delenv(name)
        yield home


@pytest.fixture(scope="session", autouse=True)
def _forked_starts(_own_home):
    """`STOCKADE` starts as a fork of a process that has already imported the libraries."""
    with forked_starts():
        yield


@pytest.fixture
def real_start():
    """Start `STOCKADE` in a new interpreter, for a test of starting, ending or the process's own memory."""
    with real_starts():
        yield


@pytest.fixture
def start():
    """Start `stockade ARGS...` and shake hands with it."""
    with ExitStack() as stack:

        def start(*arguments, env=None, cwd=None, prefix=(), **capabilities):
            argv = [*prefix, *STOCKADE, *map(str, arguments)]
            session = stack.enter_context(Session(argv, os.environ | (env or {}), cwd))
            session.initialize(**capabilities)
            return session

        yield start


@pytest.fixture(scope="session")
def cluster(request):
    """A `Server`, which may be in a container."""
    if wants_container():
        with in_container() as running:
            yield running
    else:
        yield request.getfixturevalue("local_cluster")


@pytest.fixture(scope="session")
def local_cluster():
    """A `Cluster`, for a test that needs the server's log, its socket or the `psql` of its version."""
    assert programs(), "PostgreSQL is not installed. Run scripts/setup test."
    with Cluster(programs()) as running:
        yield running
