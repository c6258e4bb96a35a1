"""Random reads, plans, exports and descriptions."""

from exact.drafting import Draft, Source, is_offered

SHAPES = {
    "star": (
        "SELECT * FROM {a.table}",
        "SELECT * FROM {a.table} a WHERE {a.where}",
        "SELECT 1 AS one, a.*, a.id, * FROM {a.table} AS a",
        "SELECT*FROM {a.table}",
        "SELECT ALL {a.bare}.* FROM {a.table};",
        "SELECT a.* AS ignored FROM {a.table} a",
        "SELECT DISTINCT * FROM {a.table}",
        "SELECT count(*), 2 * 3 AS six FROM {a.table} a WHERE {a.where}",
        "SELECT * FROM (SELECT * FROM {a.table}) a WHERE {a.where}",
        "SELECT * FROM {a.table} *",
    ),
    "TABLE": ("TABLE {a.table}", "(TABLE {a.table})", "SELECT * FROM (TABLE {a.table}) s", "TABLE {a.only}"),
    "columns": (
        "SELECT {a.column}, {a.column} FROM {a.table} a WHERE {a.where}",
        "SELECT id, a.{a.column} AS secret FROM {a.table} a",
        "SELECT qty, count(a.{a.column}), max(name) FROM {a.table} a GROUP BY ROLLUP (qty)",
        "SELECT id, rank() OVER (ORDER BY {a.column}::text) FROM {a.table}",
    ),
    "qualified column": (
        "SELECT {a.qualified}.{a.column} FROM {a.qualified}",
        "SELECT {a.qualified}.* FROM {a.table}",
        "SELECT {a.bare}.id FROM {a.qualified} WHERE {a.qualified}.qty > {d.number}",
    ),
    "whole row": (
        "SELECT a FROM {a.table} a",
        "SELECT {a.bare} FROM {a.table}",
        "SELECT a::text, (a.*)::text AS again FROM {a.table} a",
        "SELECT to_jsonb(a), row_to_json(a.*) FROM {a.table} a WHERE {a.where}",
        "SELECT json_agg(a ORDER BY id) FROM {a.table} a",
        "SELECT id, a IS NOT NULL AS whole, a IS NULL AS empty FROM {a.table} a",
        "SELECT ROW(a.*), ROW(1, a.*)::text AS longer FROM {a.table} a",
        "SELECT count(a), count(a.*), count(DISTINCT a::text) FROM {a.table} a",
        "SELECT a.row_to_json FROM {a.table} a",
        "SELECT e.* FROM {a.table} a, json_each_text(to_json(a)) e",
        "SELECT v.* FROM {a.table} a, LATERAL (VALUES (a.*)) v",
    ),
    "field of a row": (
        "SELECT (a).* FROM {a.table} a",
        "SELECT (a.*).*, ((a)).id FROM {a.table} a",
        "SELECT (a).{a.column}, (a.*).{a.column} FROM {a.table} a",
        "SELECT qty(a), {a.secret}(a) FROM {a.table} a",
        "SELECT (s.a).* FROM (SELECT a FROM {a.table} a) s",
        "SELECT (s.whole).{a.column} FROM (SELECT a AS whole FROM {a.table} a OFFSET 0) s",
    ),
    "join": (
        "SELECT * FROM {a.table} a JOIN {b.table} b ON a.id = b.id WHERE {b.where}",
        "SELECT b.*, a.{a.column} FROM {a.table} a, {b.table} b WHERE a.qty = b.qty AND {a.where}",
        "SELECT * FROM ({a.table} a CROSS JOIN (VALUES (1)) v(n))",
    ),
    "outer join": (
        "SELECT * FROM {a.table} a FULL JOIN {b.table} b ON a.id = b.id + 6",
        "SELECT b.id, a, to_json(a), a IS NULL AS lone FROM {b.table} b LEFT JOIN {a.table} a ON a.id = b.id + 6",
        "SELECT count(a), count(b.*) FROM {a.table} a RIGHT JOIN {b.table} b ON a.id = b.id + 6",
    ),
    "USING": (
        "SELECT * FROM {a.table} a JOIN {b.table} b USING (id)",
        "SELECT * FROM {a.table} a FULL JOIN {b.table} b USING (qty, id)",
        "SELECT u.*, a.* FROM {a.table} a LEFT JOIN {b.table} b USING (id) AS u",
        "SELECT count(*) FROM {a.table} a JOIN {a.table} b USING ({a.column})",
    ),
    "NATURAL": (
        "SELECT * FROM {a.table} a NATURAL LEFT JOIN {b.table} b",
        "SELECT count(*) FROM {a.table} a NATURAL JOIN {a.table} b",
        "SELECT * FROM {a.table} a NATURAL JOIN (SELECT generate_series(100, 999, 9) AS salary, 2 AS id) s",
    ),
    "aliased join": (
        "SELECT j.* FROM ({a.table} a JOIN {b.table} b USING (id)) j",
        "SELECT j FROM ({a.table} a JOIN {b.table} b ON a.id = b.id) AS j",
        "SELECT * FROM ({a.table} a JOIN {b.table} b USING (id)) j ({a.aliases})",
        "SELECT j.{a.column} FROM ({a.table} a CROSS JOIN (SELECT 1) s) j",
    ),
    "column aliases": (
        "SELECT * FROM {a.table} a ({a.aliases})",
        "SELECT c0, c1, a.c2 FROM {a.table} a (c0, c1, c2)",
        "SELECT to_json(a) FROM {a.table} a ({a.aliases_of_row})",
        "SELECT * FROM (SELECT * FROM {a.table}) s ({a.aliases})",
    ),
    "LATERAL": (
        "SELECT * FROM {a.table} a, LATERAL (SELECT a.*) s",
        "SELECT s.* FROM {b.table} b LEFT JOIN LATERAL (SELECT * FROM {a.table} a WHERE a.id = b.qty) s ON true",
        "SELECT s.e FROM {a.table} a, LATERAL (SELECT {a.column} AS e) s",
    ),
    "shadowed alias": (
        "SELECT (SELECT s.e FROM (SELECT a.{a.secret} e) s, pg_am a LIMIT 1) FROM {a.table} a",
        "SELECT (SELECT s.e FROM (SELECT a.{a.column} e) s, (SELECT 1) a) FROM {a.table} a",
        "SELECT (SELECT s.e FROM (SELECT to_json(a.*) e) s, pg_am a LIMIT 1) FROM {a.table} a",
        "SELECT (SELECT a.secret FROM (SELECT 1 AS secret) a) FROM {a.table} a",
        "SELECT (SELECT salary FROM (SELECT 1 AS salary) s) FROM {a.table} a",
        "SELECT (SELECT a FROM (SELECT 1 AS a) s) FROM {a.table} a",
        "SELECT (SELECT to_json(a) FROM {b.table} a WHERE a.id = 2) FROM {a.table} a",
        "SELECT name AS secret FROM {a.table} ORDER BY secret",
    ),
    "subquery": (
        "SELECT id FROM {b.table} b WHERE EXISTS (SELECT * FROM {a.table} a WHERE a.qty = b.id)",
        "SELECT id FROM {b.table} b WHERE qty NOT IN (SELECT qty FROM {a.table} a WHERE {a.where})",
        "SELECT ARRAY(SELECT a.{a.column}::text FROM {a.table} a ORDER BY id)",
    ),
    "CTE": (
        "WITH c AS (SELECT * FROM {a.table}) SELECT * FROM c a WHERE {a.where}",
        "WITH c ({a.aliases}) AS MATERIALIZED (TABLE {a.table}) SELECT c FROM c",
        "WITH {a.bare} AS (SELECT * FROM {a.qualified} WHERE qty > 2) SELECT * FROM {a.bare}",
        "WITH {a.bare} AS (SELECT 1 AS secret) SELECT secret, * FROM {a.bare}",
        "WITH c AS (SELECT * FROM {a.table}), {a.bare} AS (SELECT 1) TABLE c",
        "WITH RECURSIVE c AS (SELECT *, 0 n FROM {a.table} WHERE id = 2"
        " UNION ALL SELECT a.*, n + 1 FROM c JOIN {a.table} a ON a.id = c.id + 2) TABLE c",
    ),
    "set operation": (
        "SELECT * FROM {a.table} UNION ALL TABLE {a.table}",
        "(TABLE {a.table}) EXCEPT (SELECT * FROM {a.table} a WHERE {a.where})",
        "SELECT id, name FROM {a.table} INTERSECT SELECT id, name FROM {b.table}",
    ),
    "error from a row": (
        "SELECT id FROM {a.table} WHERE 1 / (qty - {d.number}) > 0",
        "SELECT id FROM {a.table} WHERE 1 / (id - 2 * {d.number} - 1) = 0",
        "SELECT id FROM {a.table} WHERE name::int > 0",
        "SELECT a::text::int FROM {a.table} a",
        "SELECT secrat, salery FROM {a.table}",
    ),
    "call": (
        "SELECT id, {d.call} AS answer FROM {a.table} a",
        "SELECT * FROM {a.table} a, LATERAL (SELECT {d.call}) s",
    ),
    "ONLY": ("SELECT * FROM {a.only} a WHERE {a.where}",),
}
OF_TABLES = {
    "GROUP BY the key": (
        "SELECT a.*, count(*) FROM {a.grouped} a GROUP BY a.id",
        "SELECT id, name, count(b.qty) FROM {a.grouped} a LEFT JOIN (SELECT 1 qty) b ON true GROUP BY id",
    ),
    "TABLESAMPLE": (
        "SELECT * FROM {a.stored} TABLESAMPLE SYSTEM (100)",
        "SELECT a, a.id FROM {a.stored} a TABLESAMPLE BERNOULLI (100) REPEATABLE (1)",
    ),
    "system column": ("SELECT *, tableoid > 0 AS stored FROM {a.stored}",),
}
ORDERED = (
    "SELECT * FROM {a.table} ORDER BY id DESC LIMIT 3 OFFSET 1",
    "(SELECT id FROM {a.table} ORDER BY qty, id)",
    "((SELECT * FROM {a.table}) ORDER BY name, id)",
    "TABLE {a.table} ORDER BY id",
    "SELECT a.*, 0 FROM {a.table} a ORDER BY a.{a.column}::text, a.id",
    "SELECT DISTINCT ON (qty) * FROM {a.table} ORDER BY qty, id",
    "SELECT id FROM {a.table} a ORDER BY a::text",
)
BY_PLAN = (
    "SELECT id FROM {a.table} WHERE qty >= 0",
    "SELECT id, qty FROM {a.table} ORDER BY qty",
    "SELECT id FROM {a.table} ORDER BY name LIMIT 4",
    "SELECT string_agg(id::text, ',') FROM {a.table} a WHERE {a.where}",
    "SELECT qty, array_agg(id) FROM {a.table} GROUP BY qty",
    "SELECT id, row_number() OVER () FROM {a.table}",
    "SELECT DISTINCT ON (qty) id FROM {a.table} ORDER BY qty",
)
PLANNED = (
    "SELECT * FROM {a.table} a WHERE {a.where}",
    "SELECT id FROM {a.table} WHERE qty >= {d.number}",
    "SELECT id FROM {a.table} WHERE qty >= 0 AND id > {d.number} LIMIT 1",
    "SELECT count(*) FROM {a.table} a JOIN {b.table} b USING (qty)",
    "SELECT a FROM {a.table} a ORDER BY qty LIMIT 2",
)
EXPLAINS = ("EXPLAIN ANALYZE ", "EXPLAIN (ANALYZE, FORMAT JSON) ", "EXPLAIN (ANALYZE, VERBOSE, COSTS OFF) ", "EXPLAIN ")
SWITCHES = ("enable_bitmapscan", "enable_sort", "enable_hashagg", "enable_hashjoin", "enable_indexonlyscan")


def choose(random, schema):
    offered = [each for each in schema.relations if is_offered(each)]
    narrowed = [each for each in offered if each.narrowed and not each.parent]
    subject = random.choice(random.choice([narrowed or offered, narrowed or offered, offered, schema.relations]))
    tool = random.choices(["query", "export_query", "describe_table"], [90, 7, 3])[0]
    draft = Draft(random, schema, tool, subject)
    if tool == "describe_table":
        draft.statement.shape = "description"
        draft.statement.arguments["table"] = Source(draft, subject, "a").qualified
        return draft.statement
    kind = random.choices(["any", "fixed", "matters", "plan"], [76, 6, 9, 9 if tool == "query" else 0])[0]
    statement = _select(draft, kind)
    if tool == "export_query":
        statement.arguments["format"] = random.choice(["csv", "jsonl", "jsonl"])
    elif random.random() < (0.7 if kind in ("matters", "plan") else 0.15):
        switches = ["enable_seqscan", *random.sample(SWITCHES, random.randint(0, 3))]
        statement.arguments["settings"] = dict.fromkeys(switches, False)
    return statement


def _select(draft, kind):
    random = draft.random
    draft.statement.order = kind
    if kind == "fixed":
        return draft.fill("ORDER BY", random.choice(ORDERED))
    if kind == "matters":
        return draft.fill("order of the plan", random.choice(BY_PLAN))
    if kind == "plan":
        draft.statement.order = "matters"
        return draft.fill("EXPLAIN", random.choice(EXPLAINS) + random.choice(PLANNED))
    shapes = SHAPES | (OF_TABLES if draft.statement.subject.kind == "table" else {})
    if draft.statement.tool == "query":  # an export needs a column
        shapes["no column"] = ("SELECT FROM {a.table}",)
    shape = random.choice([*shapes, "star", "whole row", "call", "call"])
    return draft.fill(shape, random.choice(shapes[shape]))
