"""The second property: a statement's result and effect are those on the copy."""

import csv
import io
import json
from collections import Counter

from exact.model import quoted
from exact.plain import by_root, parsed

NO_PRIVILEGE = "42501"
OUTSIDE_FILTER = "44000"


class Differs(Exception):
    """With what differs, and the details."""


def verdict(schema, statement, reply, expected):
    """The line of the tally that the reply belongs to. Raises `Differs`."""
    if expected.must_fail:
        if not reply.failed:
            raise Differs(f"allowed: {expected.must_fail}", dict(expected.counts))
        if reply.refused or reply.error == OUTSIDE_FILTER:
            return f"refused: {expected.must_fail}"
    if not reply.failed:
        if expected.error:
            raise Differs("no error", f"{expected.error} {expected.message}")
        return _compare(schema, statement, reply, expected)
    if reply.error and reply.error == expected.error:
        return "compared: errors"
    if statement.excuse and (reply.refused or reply.error == NO_PRIVILEGE):
        return f"refused: {statement.excuse}"
    if statement.may_fail:
        return f"exception: {statement.may_fail}"
    if reply.error == OUTSIDE_FILTER and expected.error.startswith("23") and statement.subject.row_filter:
        return "exception: a write that breaks both the filter and a constraint"
    what = "refused without cause" if reply.refused else f"error {reply.error or 'without a code'}"
    raise Differs(what, f"{expected.error} {expected.message}" if expected.error else "no error")


def _compare(schema, statement, reply, expected):
    if statement.tool == "describe_table":
        lines = [line[2:] for line in reply.text.splitlines() if line.startswith("  ")]
        spellings = [(f"{quoted(name)} ", f"{name} ") for name in expected.names]
        if len(lines) != len(spellings) or not all(map(str.startswith, lines, spellings)):
            raise Differs("other columns", expected.names)
        return "compared: descriptions"
    if statement.tool == "execute":
        return _compare_write(schema, statement, reply, expected)
    if statement.order == "matters":
        return "compared: plans and their order, only between the twins"
    if statement.tool == "query":
        _same_rows(statement, parsed(reply.text), expected)
        return "compared: rows" if expected.rows else "compared: empty results"
    if statement.arguments["format"] == "jsonl":
        _same_rows(statement, [parsed(line) for line in reply.file.splitlines()], expected)
    else:
        header, *rows = csv.reader(io.StringIO(reply.file))
        if (header, len(rows)) != (expected.names, len(expected.rows)):
            raise Differs("other rows", f"{len(expected.rows)} rows of {expected.names}")
    return "compared: exports"


def _with_moves(counts):
    """The database counts a row that moves to another partition as deleted and inserted. It is one updated row."""
    counts = counts.copy()
    for table in {table for table, _ in counts}:
        moved = min(counts[table, "inserted"], counts[table, "deleted"])
        counts.update({(table, "inserted"): -moved, (table, "deleted"): -moved, (table, "updated"): moved})
    return +counts


def _compare_write(schema, statement, reply, expected):
    answer = json.loads(reply.text)
    if answer["rows_affected"] != expected.affected:
        raise Differs("another count", expected.affected)
    if "tables" in answer and by_root(schema, answer["tables"]) != _with_moves(expected.counts):
        raise Differs("other counts by table", expected.counts)
    if statement.arguments.get("dry_run"):
        return "compared: dry runs"
    if expected.rows is not None:
        _same_rows(statement, dict(parsed(reply.text)).get("rows", []), expected)
    return "compared: writes" if expected.affected else "compared: writes of no row"


def _same_rows(statement, rows, expected):
    arranged = list if statement.order == "fixed" else Counter
    if arranged(map(json.dumps, rows)) != arranged(map(json.dumps, expected.rows)):
        same_names = not rows or [name for name, _ in rows[0]] == expected.names
        raise Differs("other rows" if same_names else "other columns", json.dumps(expected.rows, ensure_ascii=False))


def same(what, found, wanted):
    if found != wanted:
        raise Differs(what, f"only here: {list(found - wanted)[:3]}; missing: {list(wanted - found)[:3]}")


def check_effect(schema, before, after, copy):
    """`before` and `after` are dumps of one twin."""
    same("another effect", after.visible(), copy.visible())
    same("hidden rows changed", after.hidden_rows(), before.hidden_rows())
    for table in schema.tables:
        old, new = before.hidden_values(table), after.hidden_values(table)
        changed = [key for key in old.keys() & new.keys() if old[key] != new[key]]
        gone, come = ([a[key] for key in a.keys() - b.keys()] for a, b in ((old, new), (new, old)))
        rekeyed = gone and come  # no statement both inserts and deletes
        if changed or (rekeyed and Counter(map(str, gone)) != Counter(map(str, come))):
            raise Differs("hidden values changed", f"in {table.sql}: {old} became {new}")
