"""The PostgreSQL server against the reference one and psql, on a throw-away cluster."""

import subprocess
import tempfile
from pathlib import Path

import psycopg

from harness import calling, compare, connect, megabytes, node_server, ours, report
from stockade.attacks.cluster import Cluster, programs

ORDERS = """
CREATE TABLE orders AS SELECT n AS id, n % 1000 AS customer, md5(n::text) AS code, (n % 9000 / 100.0)::numeric(8, 2)
    AS total, timestamptz '2024-01-01' + n * interval '1 s' AS placed FROM generate_series(1, 1000000) n;
ALTER TABLE orders ADD PRIMARY KEY (id); ANALYZE orders
"""
LOOKUP = "SELECT * FROM orders WHERE id = 4711"
AGGREGATE = "SELECT customer % 10, avg(total), max(md5(code)) FROM orders GROUP BY 1"


def after_commit(connection, call):
    """After any commit, our server reads the catalogue's digest."""

    def both():
        connection.execute("SELECT txid_current()")
        call()

    return both


def main(folder, cluster):
    name = cluster.database(ORDERS)
    cluster.sql("VACUUM orders", name)
    url = cluster.url(name, name)
    command = ours("postgres", folder, postgres={"databases": {"shop": {"url": url}}})
    with connect(command) as mine, connect([*node_server("server-postgres", "0.6.2"), url]) as theirs:
        some = "SELECT * FROM orders LIMIT 200"
        for work, sql, target in [
            ("primary-key lookup", LOOKUP, 1.2),
            ("200 rows", some, 1),
        ]:
            compare(work, *(calling(session, "query", sql=sql) for session in (mine, theirs)), 1000, target)
        with psycopg.connect(url, autocommit=True) as other:
            lookups = [after_commit(other, calling(session, "query", sql=LOOKUP)) for session in (mine, theirs)]
            compare("a commit elsewhere, then the lookup", *lookups, 1000, 1.2)
        before, everything = megabytes(mine), calling(mine, "query", sql="SELECT * FROM orders")
        compare("a million rows, over our 200", everything, calling(mine, "query", sql=some), 500, 1.2)
        report("memory that the million rows add", megabytes(mine) - before, 2, f"to {before:.0f} MB", " MB")

        pipe = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        with subprocess.Popen([cluster.programs / "psql", "-XAt", "-R", " ", url], **pipe) as psql:

            def through_psql():
                psql.stdin.write(f"{AGGREGATE};\n".encode())
                assert psql.stdout.readline()

            compare("a large aggregate, over psql", calling(mine, "query", sql=AGGREGATE), through_psql, 10, 1.15)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, Cluster(programs()) as running:
        main(Path(scratch).resolve(), running)
