"""The PostgreSQL server, on a throw-away cluster. The table of orders has 100,000 rows at the usual size."""

from urllib.parse import urlsplit

from speed_rows.model.row import ONCE, SLOW, Row, only_stockade
from speed_rows.model.servers import REFERENCE_POSTGRES, Serve
from speed_rows.model.side import cluster
from speed_rows.model.works import Memory, Program, Sql, sum_of_peaks
from speed_rows.model.worlds import ONE_FILE
from stockade.attacks.database import make_logins

LOOKUP = "SELECT * FROM orders WHERE id = 4711"
SOME_ROWS = "SELECT * FROM orders LIMIT 200"
AGGREGATE = "SELECT customer % 10, avg(total), max(md5(code)) FROM orders GROUP BY 1"
JOIN = "SELECT b.* FROM orders a JOIN orders b ON b.id = a.customer WHERE a.id = 4711"
UPDATE = "UPDATE notes SET body = 'note $number' WHERE id = 1"
WRITES = {"tables": ["public.notes"]}
HIDDEN_COLUMN = {"hide_columns": ["orders.code"]}
# For each topic of `diagnose`, a plain look at the same statistics.
STATISTICS = {
    "indexes": "TABLE pg_stat_user_indexes",
    "locks": "TABLE pg_locks",
    "sizes": "SELECT relname, pg_total_relation_size(relid) FROM pg_stat_user_tables ORDER BY 2 DESC LIMIT 8",
    "slow_queries": "TABLE pg_stat_activity",
    "vacuum": "SELECT * FROM pg_stat_user_tables ORDER BY n_dead_tup DESC LIMIT 8",
}


def serving(**database):
    return Serve(files={"write": ["$tree"]}, postgres={"databases": {"shop": {"url": "$url", **database}}})


def restricted_login(side):
    return make_logins(cluster(), side.database, HIDDEN_COLUMN, [f"{side.database}_reader"])[0]


def make_reader_and_writer(side):
    names = [f"{side.database}_{kind}" for kind in ("notes", "notes_writer")]
    urls = make_logins(cluster(), side.database, {"writes": WRITES | {"url": ""}}, names)
    side.remembered |= dict(zip(("reader", "writer"), urls, strict=True))


def resource(side):
    return f"postgres://{side.database}@127.0.0.1:{urlsplit(side.url).port}/orders/schema"


OURS = serving(
    export={"max_rows": 10**6},
    queries={
        "get_order": {
            "description": "One order by its id.",
            "sql": "SELECT * FROM orders WHERE id = %(id)s",
            "parameters": {"id": "integer"},
        }
    },
)
WRITING = serving(url="$reader", writes=WRITES | {"url": "$writer"})
HIDING_A_COLUMN = serving(url=restricted_login, **HIDDEN_COLUMN)
HIDING_A_TABLE = serving(hide_tables=["t1"], enforce="statement")
LIST_RESOURCES = REFERENCE_POSTGRES.request("resources/list")
READ_RESOURCE = REFERENCE_POSTGRES.request("resources/read", uri=resource)


def query(name, sql, server=OURS, peer_sql=None, **options):
    peer = REFERENCE_POSTGRES.call("query", sql=peer_sql or sql)
    return Row(name, ONE_FILE, server.call("query", sql=sql), peer, **options)


def export(format):
    return OURS.call("export_query", sql="TABLE orders", path=f"orders$number.{format}")


def copy(sql):
    return Program("psql", "-Xq", "$url", "-c", f"\\copy ({sql}) TO 'orders$number' CSV", label="psql's `\\copy`")


ROWS = [
    query("query:key_lookup", LOOKUP, target=1.1),
    query("query:200_rows", SOME_ROWS, target=0.8),
    query("query:new_statement", "SELECT * FROM orders WHERE id = $number"),
    query("query:after_a_commit", LOOKUP, prepare=[Sql("SELECT txid_current()")]),
    query("query:cut_at_200_rows", "SELECT * FROM orders", peer_sql=SOME_ROWS),
    query("query:aggregate", AGGREGATE),
    Row("query:named", ONE_FILE, OURS.call("get_order", id=4711), REFERENCE_POSTGRES.call("query", sql=LOOKUP)),
    Row("list_tables", ONE_FILE, OURS.call("list_tables"), LIST_RESOURCES),
    Row("describe_table", ONE_FILE, OURS.call("describe_table", table="orders"), READ_RESOURCE),
    Row("resources/list", ONE_FILE, OURS.request("resources/list"), LIST_RESOURCES),
    Row("resources/read", ONE_FILE, OURS.request("resources/read", uri=resource), READ_RESOURCE),
    *(
        Row(f"diagnose:{topic}", ONE_FILE, OURS.call("diagnose", topic=topic), Sql(sql))
        for topic, sql in STATISTICS.items()
    ),
    Row("export_query:csv", ONE_FILE, export("csv"), copy("TABLE orders"), pace=SLOW),
    Row("export_query:jsonl", ONE_FILE, export("jsonl"), copy("SELECT row_to_json(orders) FROM orders"), pace=SLOW),
    Row(
        "execute",
        ONE_FILE,
        WRITING.call("execute", sql=UPDATE).expecting('"rows_affected": ?1'),
        Sql(UPDATE),
        setup=[only_stockade(make_reader_and_writer)],
    ),
    query("query:hidden_column", JOIN, HIDING_A_COLUMN),
    query("query:hidden_table_after_a_commit", LOOKUP, HIDING_A_TABLE, prepare=[Sql("SELECT txid_current()")]),
    Row(
        "memory:whole_table",
        ONE_FILE,
        Memory(sum_of_peaks, OURS.call("query", sql="TABLE orders"), export("csv"), export("jsonl")),
        Memory(sum_of_peaks, OURS.call("export_query", sql=SOME_ROWS, path="some$number.csv")),
        pace=ONCE,
    ),
]
