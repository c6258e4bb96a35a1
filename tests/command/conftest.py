import pytest

from support import plant, write_policy


@pytest.fixture
def project(tmp_path):
    return plant(tmp_path / "project", {"readme": "hello\n", ".env": "KEY=secret\n"})


@pytest.fixture
def serve(start, tmp_path, project):
    def serve(programs, files=None, **options):
        policy = write_policy(tmp_path, files={"write": [project], **(files or {})}, command={"programs": programs})
        session = start("command", "--policy", policy, **options)
        session.timeout = 120
        session.run = lambda *words, **more: session.call("run_command", command=words, **more)
        return session

    return serve
