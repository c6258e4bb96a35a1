"""The tests' shared PostgreSQL: the official image where a Docker engine answers, and `initdb` elsewhere."""

import os
from contextlib import closing, contextmanager

import docker
from testcontainers.community.postgres import PostgresContainer

from stockade.attacks.cluster import INITDB_OPTIONS, Server

IMAGE = "postgres:18"


def docker_answers():
    try:
        with closing(docker.from_env(timeout=5)) as client:
            return client.ping()
    except (docker.errors.DockerException, OSError):
        return False


def wants_container():
    """TEST_POSTGRES settles it without asking Docker, so that a workflow cannot fall back to `initdb` unnoticed."""
    if choice := os.environ.get("TEST_POSTGRES"):
        assert choice in ("container", "initdb"), "TEST_POSTGRES must be container or initdb."
        return choice == "container"
    return docker_answers()


@contextmanager
def in_container():
    """Set up as `Cluster` is. The port is the same inside, so that the server can reach itself by its own URL."""
    server = Server()
    container = PostgresContainer(IMAGE, server.port, username="postgres", password=server.password, dbname="postgres")
    container.with_envs(PGPORT=str(server.port), POSTGRES_INITDB_ARGS=INITDB_OPTIONS)
    container.with_command("postgres -c fsync=off")
    container.ports = {f"{server.port}/tcp": ("127.0.0.1", server.port)}  # with_bind_ports takes no address
    with container:
        yield server
