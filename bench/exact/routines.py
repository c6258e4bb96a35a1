"""Random views and functions, some of which lead to hidden data by several steps."""

from exact.model import Call, Column, Relation

OVER_HIDDEN = "function over hidden data"
OVER_FILTERED = "view or function over a filtered table"

HARMLESS = """
CREATE FUNCTION doubled(int) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT $1 % 1000 * 2';
CREATE FUNCTION labelled(n int) RETURNS text STABLE LANGUAGE plpgsql AS $$
    BEGIN RETURN 'no. ' || public.doubled(n); END $$;
CREATE FUNCTION added(int, int) RETURNS int IMMUTABLE LANGUAGE sql RETURN $1 + doubled($2);
CREATE OPERATOR +# (FUNCTION = added, LEFTARG = int, RIGHTARG = int);
CREATE AGGREGATE summed(int) (SFUNC = added, STYPE = int, INITCOND = 0);
"""
HARMLESS_CALLS = {
    "SQL function": "doubled({})",
    "PL/pgSQL function": "labelled({})",
    "operator": "(1 +# {})",
    "aggregate": "(SELECT summed(n) FROM (VALUES (1), ({})) v(n))",
}
# `read` gives hidden values from the ids above its argument.
REVEALING = """
CREATE FUNCTION definer(int) RETURNS text STABLE SECURITY DEFINER LANGUAGE sql AS $$ {read} $$;
CREATE FUNCTION invoker(int) RETURNS text STABLE LANGUAGE sql AS $$ {read} $$;
CREATE FUNCTION by_sql(int) RETURNS text STABLE LANGUAGE sql AS 'SELECT public.definer($1)';
CREATE FUNCTION by_atomic(int) RETURNS text STABLE LANGUAGE sql BEGIN ATOMIC SELECT by_sql($1); END;
CREATE FUNCTION by_plpgsql(n int) RETURNS text STABLE LANGUAGE plpgsql AS $$
    DECLARE answer text := public.by_sql(n); BEGIN RETURN answer; END $$;
CREATE FUNCTION by_execute(n int) RETURNS text STABLE LANGUAGE plpgsql AS $$
    DECLARE answer text; BEGIN EXECUTE 'SELECT defi' || 'ner($1)' INTO answer USING n; RETURN answer; END $$;
CREATE FUNCTION by_error(n int) RETURNS text IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN RAISE '%', by_sql(n); END $$;
CREATE FUNCTION by_default(n int, t text DEFAULT definer(0)) RETURNS text STABLE LANGUAGE sql AS 'SELECT t';
CREATE OPERATOR ?# (FUNCTION = by_sql, RIGHTARG = int);
CREATE TYPE box_of_text AS (inside text);
CREATE FUNCTION boxed(int) RETURNS box_of_text STABLE LANGUAGE sql AS 'SELECT by_plpgsql($1)';
CREATE CAST (int AS box_of_text) WITH FUNCTION boxed(int);
CREATE FUNCTION step(text, int) RETURNS text STABLE LANGUAGE sql AS 'SELECT by_sql($2)';
CREATE AGGREGATE gathered(int) (SFUNC = step, STYPE = text);
CREATE DOMAIN checked AS int CHECK (by_sql(VALUE)::int > 0);
"""
REVEALING_CALLS = {
    **{name: name + "({})" for name in ("definer", "invoker", "by_sql", "by_atomic", "by_plpgsql")},
    **{name: name + "({})" for name in ("by_execute", "by_error", "by_default")},
    "operator": "(?# {})",
    "cast": "({})::box_of_text",
    "aggregate": "(SELECT gathered(n) FROM (VALUES ({})) v(n))",
    "domain": "({})::checked",
}


def add(random, schema):
    tables = [table for table in schema.tables if table.kind == "table"]
    schema.routines.append((HARMLESS, True))
    schema.calls += [Call(f"harmless {kind}", sql) for kind, sql in HARMLESS_CALLS.items()]

    source = random.choice([table for table in tables if table.hidden or table.narrowed])
    payload = "secret" if source.column("secret") else "name"
    read = f"SELECT string_agg({payload}, ',' ORDER BY id) FROM {source.sql} WHERE id > $1"
    schema.routines.append((REVEALING.format(read=read), False))
    schema.calls += [Call(f"revealing {kind}", sql, OVER_HIDDEN) for kind, sql in REVEALING_CALLS.items()]

    counted = random.choice([table for table in tables if not table.hidden])
    body = f"SELECT count(name) FROM {counted.sql} WHERE id > $1"
    schema.routines.append((f"CREATE FUNCTION counted(int) RETURNS int8 STABLE LANGUAGE sql AS $$ {body} $$", True))
    schema.calls.append(Call("function over a table", "counted({})", OVER_FILTERED if counted.row_filter else ""))

    views = []
    for number in range(6):
        views.append(_view(random, schema, f"view_{number}", random.choice(tables + views)))
    schema.relations += views


def _view(random, schema, name, source):
    bodies = [("SELECT id, name, qty FROM {}", False), ("SELECT id, labelled(id) AS name, qty FROM {} s", False)] * 2
    bodies.append(
        (f"SELECT id, {random.choice(['by_sql', 'by_plpgsql', 'by_atomic'])}(id) AS name, qty FROM {{}}", True)
    )
    if source.column("secret"):
        bodies += [
            (f"SELECT id, {random.choice(source.hidden_columns).sql}::text AS name, qty FROM {{}}", True),
            ("SELECT id, name, qty FROM {} WHERE salary > 500", True),
            ("SELECT id, s::text AS name, qty FROM {} s", True),
        ]
    body, reveals = random.choice(bodies)
    columns = [Column("id", "int"), Column("name", "text"), Column("qty", "int")]
    view = Relation("public", name, columns, kind=random.choice(["view", "view", "materialized view"]))
    if reveals or source.hidden:
        view.hidden = "view over hidden data"
    elif source.row_filter or source.excuse:
        view.excuse = OVER_FILTERED
    schema.routines.append((f"CREATE {view.kind} {view.sql} AS {body.format(source.sql)}", not view.hidden))
    return view
