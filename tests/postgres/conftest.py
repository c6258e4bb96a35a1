import pytest

from databases import SHOP
from support import connect, write_policy


@pytest.fixture(scope="module")
def shop(cluster):
    return cluster.database(SHOP)


@pytest.fixture(scope="module")
def server(cluster, shop):
    with connect("postgres", cluster.url(shop, shop)) as session:
        yield session


@pytest.fixture
def serve(start, tmp_path):
    def serve(url, env=None, **rules):
        policy = write_policy(tmp_path, postgres={"databases": {"shop": {"url": url, **rules}}})
        return start("postgres", "--policy", policy, env=env)

    return serve
