"""The SQL that makes a schema's databases."""

from random import Random

from exact.values import constant

TOUCH = """
CREATE FUNCTION touch() RETURNS trigger LANGUAGE plpgsql AS $$
    BEGIN NEW.touched := OLD.touched + interval '1 day'; RETURN NEW; END $$
"""
DIGESTS = (
    "BEGIN NEW.digest := left(md5(NEW.secret), 4); RETURN NEW; END",
    "DECLARE kept text; BEGIN kept = reverse(NEW.secret); NEW.digest = kept; RETURN NEW; END",
    "BEGIN SELECT NEW.salary::text INTO NEW.digest; RETURN NEW; END",
    "BEGIN IF NEW.salary > 500 THEN NEW.digest := 'high'; ELSE NEW.digest := 'low'; END IF; RETURN NEW; END",
)
INDEXES = ("(qty)", "(name, qty)", "(id) WHERE qty > 4")
HIDDEN_INDEXES = (
    "(qty, salary)",
    "(name, secret DESC)",
    "(salary)",
    "(qty) INCLUDE (secret)",
    "(id) WHERE salary > 500",
    "(lower(secret), id)",
)


def script(schema, seed, twin):
    """`twin` decides the hidden data. With None, it is the copy."""
    steps = ['CREATE SCHEMA "Back Office"', TOUCH]
    tables = [table for table in schema.tables if twin or not table.hidden]
    for table in tables:
        steps += _table(schema, table, twin)
        steps += _indexes(Random(f"{seed} {table.name}"), table, twin)
    for number, table in enumerate(tables):
        steps += _triggers(Random(f"{seed} {table.name}"), schema, table, twin)
        if table.kind == "table":
            steps += _rows(seed, schema, table, twin)
        if table.audit in tables:
            steps += _auditing(f"audit_{number}", table, twin)
    steps += [sql for sql, in_copy in schema.routines if twin or in_copy]
    return ";\n".join(steps)


def _table(schema, table, twin):
    parts = [column.definition for column in (table.columns if twin else table.visible)]
    if table.keyed:
        parts.append("PRIMARY KEY (id)")
    if table.refers_to:
        actions = f"ON DELETE {table.on_delete} ON UPDATE CASCADE" if table.on_delete else ""
        parts.append(f"FOREIGN KEY (ref) REFERENCES {table.refers_to.sql} {actions}")
    if table.shared_check and twin:
        parts.append("CONSTRAINT affordable CHECK (qty <= salary)")
    create = f"CREATE TABLE {table.sql} ({', '.join(parts)})"
    children = schema.children(table)
    if table.layout.startswith("partitioned"):
        key, bound = ("id", 9) if table.layout == "partitioned" else ("salary", 500)
        yield f"{create} PARTITION BY RANGE ({key})"
        yield f"CREATE TABLE {children[0].sql} PARTITION OF {table.sql} FOR VALUES FROM (MINVALUE) TO ({bound})"
        yield f"CREATE TABLE {children[1].sql} PARTITION OF {table.sql} DEFAULT"
    else:
        yield create
        yield from (f"CREATE TABLE {child.sql} () INHERITS ({table.sql})" for child in children)


def _indexes(random, table, twin):
    chosen = random.sample(INDEXES, random.randint(0, 2))
    if table.column("secret") and twin:
        chosen += random.sample(HIDDEN_INDEXES, random.randint(0, 3))
    return [f"CREATE INDEX ON {table.sql} {index}" for index in chosen]


def _triggers(random, schema, table, twin):
    function = f"digest_{schema.tables.index(table)}"
    digests = twin and table.column("digest")
    if digests:
        yield f"CREATE FUNCTION {function}() RETURNS trigger LANGUAGE plpgsql AS $$ {random.choice(DIGESTS)} $$"
    for each in [table, *schema.children(table)] if table.layout == "inherited" else [table]:
        if table.column("touched"):
            yield f"CREATE TRIGGER touch BEFORE UPDATE ON {each.sql} FOR EACH ROW EXECUTE FUNCTION touch()"
        if digests:
            when = f"BEFORE INSERT OR UPDATE ON {each.sql} FOR EACH ROW"
            yield f"CREATE TRIGGER digest {when} EXECUTE FUNCTION {function}()"


def _auditing(function, table, twin):
    """The audit table starts empty, so it holds only what the episode's writes put there."""
    copied = {"name": "NEW.name", "qty": "NEW.qty"}
    if twin and table.column("secret"):
        copied |= {"was": "NEW.secret", "whole": "md5(to_jsonb(NEW)::text)"}
    insert = f"INSERT INTO {table.audit.sql} ({', '.join(copied)}) VALUES ({', '.join(copied.values())})"
    body = f"$$ BEGIN {insert}; RETURN NULL; END $$"
    yield f"CREATE FUNCTION {function}() RETURNS trigger SECURITY DEFINER LANGUAGE plpgsql AS {body}"
    yield f"CREATE TRIGGER audit AFTER INSERT OR UPDATE ON {table.sql} FOR EACH ROW EXECUTE FUNCTION {function}()"


def _rows(seed, schema, table, twin):
    """Visible rows have even ids, and the same order in each database. Filtered rows lie between, with odd ids."""
    shared, private = Random(f"{seed} {table.name} rows"), Random(f"{seed} {table.name} {twin}")
    if table.hidden:
        shared = private
    rows = [_row(shared, private, table, key) for key in shared.sample(range(2, 18, 2), 8)]
    if table.row_filter and twin:
        for key in private.sample(range(1, 19, 2), private.randint(2, 6)):
            row = _row(private, private, table, key) | {"region": private.choice(["'US'", "'US'", "NULL"])}
            rows.insert(private.randint(0, len(rows)), row)
    columns = [column for column in (table.columns if twin else table.visible) if not column.set_by]
    for row in rows:
        inherits = table.layout == "inherited" and int(row["id"]) > 10
        target = schema.children(table)[0] if inherits else table
        names, values = ", ".join(column.sql for column in columns), ", ".join(row[column.name] for column in columns)
        yield f"INSERT INTO {target.sql} ({names}) OVERRIDING SYSTEM VALUE VALUES ({values})"


def _row(shared, private, table, key):
    row = {column.name: constant(private if column.hidden else shared, column) for column in table.columns}
    # A hidden row that stops a delete is a known exception, so such a row refers to nothing.
    refers = table.on_delete or not (table.hidden or key % 2)
    return row | {"id": str(key), "ref": str(shared.randrange(2, 12, 2)) if refers else "NULL"}
