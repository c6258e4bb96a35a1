import pytest

from databases import SHOP
from support import connect, write_policy


@pytest.fixture(scope="module")
def shop(cluster):
    return cluster.database(SHOP)


@pytest.fixture(scope="module")
def server(cluster, shop):
    """In a time zone that is not the database's, which must change no value."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "Asia/Tokyo")
        session = connect("postgres", cluster.url(shop, shop))
    with session:
        yield session


@pytest.fixture
def serve(start, tmp_path):
    def serve(url, env=None, **rules):
        policy = write_policy(tmp_path, postgres={"databases": {"shop": {"url": url, **rules}}})
        return start("postgres", "--policy", policy, env=env)

    return serve


@pytest.fixture
def serve_several(start, tmp_path):
    """One server for several logins or sets of rules, which is quicker than one for each."""

    def serve_several(env=None, **databases):
        return start("postgres", "--policy", write_policy(tmp_path, postgres={"databases": databases}), env=env)

    return serve_several
