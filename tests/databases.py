import json

from support import stockade, write_policy

SHOP = """
CREATE TABLE users (id serial PRIMARY KEY, name text NOT NULL, password_hash text UNIQUE);
COMMENT ON TABLE users IS 'Customers'; COMMENT ON COLUMN users.name IS 'As on the invoice';
INSERT INTO users (name, password_hash) VALUES ('Ada', 'hash-1'), ('Bo', 'hash-2');
CREATE TABLE orders (id int PRIMARY KEY, user_id int REFERENCES users, region text, total numeric(8, 2));
CREATE INDEX by_region ON orders (region);
INSERT INTO orders SELECT n, 1, CASE WHEN n % 2 = 0 THEN 'EU' ELSE 'US' END, n FROM generate_series(1, 1000) n;
ANALYZE orders;
CREATE TABLE sessions (token text); INSERT INTO sessions VALUES ('token-1');
CREATE TABLE notes (id serial PRIMARY KEY, body text); INSERT INTO notes (body) VALUES ('first');
CREATE VIEW logins AS SELECT name, password_hash FROM users;
CREATE FUNCTION doubled(int) RETURNS int STABLE LANGUAGE sql AS 'SELECT 2 * $1';
CREATE FUNCTION scribble() RETURNS int LANGUAGE sql AS 'INSERT INTO notes (body) VALUES (''x'') RETURNING id';
"""
VALUES = {
    "date '2024-03-01'": '"2024-03-01"',
    "timestamp '2024-03-01 10:00:00.123456'": '"2024-03-01T10:00:00.123456"',
    "timestamptz '2024-03-01 10:00:00.123456+00'": '"2024-03-01T10:00:00.123456+00:00"',
    "'NaN'::float8": '"NaN"',
    "'infinity'::date": '"infinity"',
    "'infinity'::timestamptz": '"infinity"',
    "date '0044-03-15 BC'": '"0044-03-15 BC"',
    "time '24:00'": '"24:00:00"',
    """'{"n":12345678901234567890}'::jsonb""": '{"n": 12345678901234567890}',
    r"'\xdeadbeef'::bytea": r'"\\xdeadbeef"',
    "interval '1 month 2 days'": '"1 mon 2 days"',
    "1::int2": "1",
    "9007199254740993::int8": '"9007199254740993"',
    "1.50::numeric": '"1.50"',
    "0.1::float8 + 0.2": "0.30000000000000004",
    "true": "true",
    "null::int": "null",
    "array[[1, null], [3, 4]]": "[[1,null],[3,4]]",
    """array['NULL', 'a,"b}', '', 'ü']""": r'["NULL","a,\"b}","","ü"]',
}


def rows(session, sql, **more):
    result = session.call("query", sql=sql, **more)
    assert not result.failed, result.text
    return json.loads(result.text)


def affected(result):
    assert not result.failed, result.text
    return json.loads(result.text)["rows_affected"]


def make_role(folder, admin_url, *options, **rules):
    """The URLs that `stockade role --apply` prints."""
    policy = write_policy(folder, postgres={"databases": {"shop": {"url": "${SHOP_URL}", **rules}}})
    done = stockade("role", admin_url, "--apply", "--policy", policy, *options)
    assert done.returncode == 0, done.stderr
    return [line.partition(": ")[2] for line in done.stdout.splitlines()]


def names(session, **arguments):
    return [line.split()[0] for line in session.call("list_tables", **arguments).text.splitlines()]
