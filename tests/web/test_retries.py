import http.client
import itertools
import re
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from stockade.attacks.cluster import free_port
from stockade.attacks.session import Result
from stockade.attacks.web import WebClient
from support import CHECKOUT, audit_lines, eventually, listens


def test_a_key_over_stdio_survives_a_crash(web, start, tmp_path):
    policy = web.policy(files={"write": ["p"]})
    (tmp_path / "p").mkdir()

    def begin(session, key, script):
        arguments = {"command": ["sh", "-c", script]}
        return session.begin(
            "tools/call", {"name": "run_command", "arguments": arguments, "_meta": {"stockade/idempotency-key": key}}
        )

    first, done, cut = start("serve", "--policy", policy), "echo x >> a; date +%N", "echo x >> b; sleep 600"
    one, twin = (Result(first.wait(call)).text for call in [begin(first, "1", done), begin(first, "1", done)])
    begin(first, "2", cut)
    eventually((tmp_path / "p/b").exists)
    first.process.kill()
    second = start("serve", "--policy", policy)
    assert one == twin == Result(second.wait(begin(second, "1", done))).text
    assert audit_lines(tmp_path)[-1]["outcome"] == "repeated"
    assert "other arguments" in Result(second.wait(begin(second, "1", cut))).text
    assert "outcome is unknown" in Result(second.wait(begin(second, "2", cut))).text
    assert (tmp_path / "p/a").read_text() == (tmp_path / "p/b").read_text() == "x\n"


def test_two_instances_behind_nginx_lose_and_double_no_write(web, tmp_path):
    names, ports, front = [f"user{n}" for n in range(8)], [free_port(), free_port()], free_port()
    servers = [web(ports[0], users={name: {} for name in names}, limits={"calls_per_minute": 10**6}), web(ports[1])]
    site = re.search(r"```nginx\n(.*?)```", (CHECKOUT / "docs/deployment.md").read_text(), re.DOTALL)[1]
    site = re.sub(r"10\.0\.0\.(\d):8080", lambda found: f"127.0.0.1:{ports[int(found[1]) - 1]}", site)
    site = re.sub(r" *ssl_cert.*\n", "", site).replace("443 ssl", f"127.0.0.1:{front}")
    folders = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    (tmp_path / "nginx.conf").write_text(
        f"daemon off; pid pid; events {{}} http {{ access_log off; {folders}\n{site} }}"
    )
    stop, acknowledged, retried = threading.Event(), {name: [] for name in names}, set()

    def work(name):
        for number in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            while True:
                try:
                    result = WebClient(front, name).call(
                        "write_file", str(number), path="log", content=f"{number}\n", append=True
                    )
                    break
                except (OSError, ValueError, http.client.HTTPException):
                    retried.add(name)
                    time.sleep(0.05)
            assert not result.failed or "outcome is unknown" in result.text, result.text
            acknowledged[name] += [number] * (not result.failed)

    def all_go_on():
        before = {name: len(numbers) for name, numbers in acknowledged.items()}
        eventually(lambda: all(len(acknowledged[name]) > before[name] + 10 for name in names), 60)

    argv = ["nginx", "-p", tmp_path, "-c", "nginx.conf", "-e", "errors"]
    with subprocess.Popen(argv) as nginx, ThreadPoolExecutor(len(names)) as threads:
        try:
            eventually(lambda: listens(front))
            running = [threads.submit(work, name) for name in names]
            all_go_on()
            busiest = max(
                servers, key=lambda server: sum(line["pid"] == server.process.pid for line in audit_lines(tmp_path))
            )
            busiest.process.kill()
            busiest.process.wait()
            web(busiest.port)
            all_go_on()
            stop.set()
            for future in running:
                future.result(60)
        finally:
            stop.set()
            nginx.terminate()
    lines = audit_lines(tmp_path)
    assert retried and len({line["pid"] for line in lines}) >= 2
    for name in names:
        written = list(map(int, (tmp_path / "users" / name / "log").read_text().split()))
        assert len(written) == len(set(written)) and set(acknowledged[name]) <= set(written)
