"""One statement, read by PostgreSQL's own parser: what kind it is, and what it names."""

import json
from dataclasses import dataclass, field
from typing import Any

import pgparse

from stockade.calls.tool import Denied, Failure
from stockade_policy.decision import deny

Node = dict[str, Any]
Name = tuple[str, str]  # the schema may be empty

WRITES = ("InsertStmt", "UpdateStmt", "DeleteStmt")
_READ_INSTEAD = "Send one SELECT, VALUES, TABLE, SHOW or EXPLAIN."
_PLAIN_SELECT = {"targetList", "fromClause", "whereClause", "limitOption", "op"}
_LEAVES = frozenset({"A_Const", "String", "ParamRef", "typeName", "location"})


@dataclass
class Scope:
    """One SELECT's tables, by the names that it calls them."""

    outer: "Scope | None" = None
    ctes: frozenset[str] = frozenset()
    tables: dict[str, Name] = field(default_factory=dict)
    opaque: bool = False  # it uses columns without naming them


@dataclass
class Statement:
    kind: str
    text: str  # without its semicolon
    body: Node
    tables: set[Name] = field(default_factory=set)
    functions: set[tuple[str, str, int]] = field(default_factory=set)  # with the number of arguments
    attributes: set[str] = field(default_factory=set)  # `x.f` can be a call of `f(x)`
    operators: set[str] = field(default_factory=set)
    columns: list[tuple[list[str], Scope]] = field(default_factory=list)
    qualified: list[tuple[int, Name]] = field(default_factory=list)  # where, in bytes, a schema's name stands


def at_position(sql: str, position: int) -> str:
    """As psql shows it."""
    start = sql.rfind("\n", 0, position - 1) + 1
    label, first = f"LINE {sql.count(chr(10), 0, start) + 1}: ", max(start, position - 80)
    excerpt = sql[first : position + 80].partition("\n")[0]
    return f"\nPOSITION: {position}\n{label}{excerpt}\n{'^':>{len(label) + position - first}}"


def parse(sql: str) -> Statement:
    if "\0" in sql:
        raise Failure("SQL cannot hold a NUL character.")
    try:
        found: list[Node] = pgparse.parse(sql)
    except pgparse.PGQueryError as error:
        raise Failure(f"ERROR 42601: {error.message[:500]}{at_position(sql, max(1, error.position))}") from None
    except (RecursionError, json.JSONDecodeError):
        raise Failure("The statement is nested too deeply. Use fewer chained operators or UNIONs.") from None
    if not found:
        raise Failure("The SQL is empty.")
    if len(found) > 1:
        raise Denied(deny("postgres.statement", f"the SQL holds {len(found)} statements", "Send one for each call."))
    ((kind, body),) = found[0]["stmt"].items()
    start, length = found[0].get("stmt_location", 0), found[0].get("stmt_len")
    data = sql.encode()
    # Blanks keep the positions of errors, and drop any semicolon that comes first.
    return Statement(kind, " " * start + data[start : start + length if length else None].decode(), body)


def _refuse(what: str) -> Denied:
    return Denied(deny("postgres.read-only", f"{what} is not a read", _READ_INSTEAD))


def _words(nodes: list[Node]) -> list[str]:
    return [node["String"]["sval"] if "String" in node else "*" for node in nodes]


def require_read(statement: Statement) -> None:
    if statement.kind not in ("SelectStmt", "ExplainStmt", "VariableShowStmt"):
        raise _refuse(statement.kind.removesuffix("Stmt").removeprefix("Variable").upper())


def survey(statement: Statement) -> None:
    """Note all that the statement names. Anything inside it that is not a plain read is refused."""
    waiting: list[tuple[str, Any, Scope]] = [("top", statement.body, Scope())]
    while waiting:
        kind, node, scope = waiting.pop()
        if isinstance(node, list):
            waiting += ((kind, item, scope) for item in node)
            continue
        if kind.endswith("Stmt") and kind not in ("SelectStmt", "selectStmt"):  # the second is a field of INSERT
            raise _refuse(f"the {kind.removesuffix('Stmt').upper()} inside this statement")
        if kind in ("intoClause", "lockingClause") and (kind == "intoClause" or statement.kind not in WRITES):
            raise _refuse("SELECT INTO" if kind == "intoClause" else "locking rows with FOR UPDATE or FOR SHARE")
        if kind in ("top", "SelectStmt") or (kind in ("larg", "rarg") and "op" in node):
            scope = _enter(node, scope, waiting)
        _note(statement, kind, node, scope)
        waiting += (
            (key, value, scope)
            for key, value in node.items()
            if isinstance(value, dict | list) and key not in _LEAVES and key != "withClause"
        )


def _enter(select: Node, outer: Scope, waiting: list[tuple[str, Any, Scope]]) -> Scope:
    """A CTE hides a table only after its own definition, unless it is recursive."""
    clause = select.get("withClause", {})
    ctes = [cte["CommonTableExpr"] for cte in clause.get("ctes", ())]
    names = [cte["ctename"] for cte in ctes]
    every = outer.ctes.union(names)
    for index, cte in enumerate(ctes):
        waiting.append(
            ("cte", cte, Scope(outer, every if clause.get("recursive") else outer.ctes.union(names[:index])))
        )
    return Scope(outer, every)


def _note(statement: Statement, kind: str, node: Node, scope: Scope) -> None:
    if "relname" in node:  # a table, or the target of a write, which is never a CTE
        name, alias = (node.get("schemaname", ""), node["relname"]), node.get("alias", {})
        if name[0] or name[1] not in scope.ctes or kind == "relation":
            statement.tables.add(name)
            called = alias.get("aliasname", name[1])
            if scope.tables.setdefault(called, name) != name:  # one name in two schemas
                scope.tables[".".join(name)], scope.opaque = name, True
            scope.opaque |= "colnames" in alias
            statement.qualified += [(node["location"], name)] * (bool(name[0]) and "catalogname" not in node)
    elif kind == "FuncCall":
        schema, function = ["", *_words(node["funcname"])][-2:]
        statement.functions.add((schema, function, len(node.get("args", ()))))
    elif kind == "ColumnRef":
        statement.columns.append((words := _words(node["fields"]), scope))
        statement.attributes.update(words[1:])
        statement.qualified += [(node["location"], (words[0], words[1]))] if len(words) == 3 else []
    elif kind == "A_Indirection":
        statement.attributes.update(_words(node["indirection"]))
    elif kind in ("A_Expr", "SubLink"):
        if node.get("subLinkType") == "EXISTS_SUBLINK":
            select, stars = node["subselect"]["SelectStmt"], [{"A_Star": Node()}]
            targets = [target["ResTarget"]["val"] for target in select.get("targetList", ())]
            if select.keys() <= _PLAIN_SELECT and all(t.get("ColumnRef", {}).get("fields") == stars for t in targets):
                select.pop("targetList", None)  # its `*` reads no column
        statement.operators.update(_words(node.get("name") or node.get("operName", []))[-1:])
    elif kind == "JoinExpr":
        scope.opaque |= bool(node.get("isNatural")) or "alias" in node
        statement.columns += (([word], scope) for word in _words(node.get("usingClause", [])))
    elif kind == "ResTarget" and "name" in node and statement.kind in WRITES and scope.outer and not scope.outer.outer:
        statement.columns.append(([node["name"]], scope))  # a column that the write sets
