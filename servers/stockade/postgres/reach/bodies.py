"""The SQL inside a function that is written in SQL or PL/pgSQL."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import pgparse

from stockade.calls.tool import Failure
from stockade.postgres.reach.objects import Path
from stockade.postgres.sql import IDENTIFIER, Node, parse, parse_all, unquoted
from stockade.postgres.syntax import constant

Variable = tuple[str, ...]  # such as ("new", "email")

_BUILDS_SQL = {"PLpgSQL_stmt_dynexecute", "PLpgSQL_stmt_dynfors", "dynquery"}
_STATEMENT = 0  # how PL/pgSQL reads a piece of SQL. From `_ASSIGNMENT` up, it begins with a variable.
_ASSIGNMENT = 3
_UNKNOWN_FIELD = re.compile(r'"(\w+)\.(\w+)" is not a known variable')
_ASSIGNED = re.compile(r"(?P<variable>[^\[:=]+)(?P<subscripts>\[.*?\])?\s*:?=(?P<value>.*)", re.DOTALL)


class Piece(NamedTuple):
    tree: Node  # one statement, or one expression
    into: tuple[Variable, ...] = ()  # what gets its result
    conditions: tuple[Node, ...] = ()  # of the branches and loops that it is in


class Body(NamedTuple):
    pieces: tuple[Piece, ...]
    path: Path
    types: frozenset[str] = frozenset()  # of its variables
    gap: str = ""  # why the pieces are not all that it runs


@lru_cache(maxsize=2000)
def of(definition: str) -> Body:
    """`definition` is a CREATE FUNCTION."""
    try:
        return _read(definition)
    except (Failure, pgparse.PGQueryError, ValueError):
        return Body((), None, gap="has a body that cannot be read")


def _read(definition: str) -> Body:
    created = parse(definition).body
    options = [option["DefElem"] for option in created["options"]]
    values = {option["defname"]: option["arg"] for option in options}
    language = values["language"]["String"]["sval"]
    path = _search_path(options)
    parameters = (each["FunctionParameter"] for each in created.get("parameters", ()))
    pieces = [Piece(parameter["defexpr"]) for parameter in parameters if "defexpr" in parameter]
    if language == "plpgsql":
        function = _plpgsql(definition)
        nodes = list(_nodes(function))
        pieces += _pieces(function, function["PLpgSQL_function"]["datums"])
        typed = (node["typname"] for kind, node in nodes if kind == "PLpgSQL_type")
        types = frozenset(unquoted(word) for name in typed for word in re.findall(IDENTIFIER, name))
        builds_sql = any(kind in _BUILDS_SQL for kind, _ in nodes)
        return Body(tuple(pieces), path, types, "builds SQL while it runs" if builds_sql else "")
    if language != "sql":
        return Body(tuple(pieces), path, gap=f"is written in {language}")
    if "sql_body" in created:  # which is printed with names as this session would find them
        return Body((*pieces, Piece(created["sql_body"].get("ReturnStmt", created["sql_body"]))), None)
    source = values["as"]["List"]["items"][0]["String"].get("sval", "")
    return Body((*pieces, *(Piece(each["stmt"]) for each in parse_all(source)[0])), path)


def _plpgsql(definition: str) -> Node:
    """The parser has no catalogue, so it does not know a variable's fields. It is shown the whole variable instead."""
    while True:
        try:
            return dict(pgparse.parse_pgsql(definition)[0])
        except pgparse.PGQueryError as error:
            unknown = _UNKNOWN_FIELD.match(error.message)
            if not unknown:
                raise
            field = rf"\b({unknown[1]})\.{unknown[2]}\b"
            as_receiver = rf"{field}(?=\s*(?::?=|\[))|(?<=into ){field}"
            definition, count = re.subn(as_receiver, r"\1\2", definition, flags=re.IGNORECASE)
            if not count:
                raise


def _search_path(options: list[Node]) -> Path:
    settings = (option["arg"]["VariableSetStmt"] for option in options if option["defname"] == "set")
    for setting in settings:
        if setting["name"] == "search_path":
            return tuple(constant(schema) or "" for schema in setting.get("args", ()))
    return None


def _nodes(tree: Any) -> Iterator[tuple[str, Node]]:
    """Each dictionary in a tree, with the key that it is under."""
    if isinstance(tree, list):
        for item in tree:
            yield from _nodes(item)
    elif isinstance(tree, dict):
        for key, value in tree.items():
            if isinstance(value, dict):
                yield key, value
            yield from _nodes(value)


def _variable(text: str) -> Variable:
    return tuple(map(unquoted, re.findall(IDENTIFIER, text)))


def _receivers(owner: Node, datums: list[Node]) -> tuple[Variable, ...]:
    """Of a declaration with a default, a SELECT INTO, or a loop."""
    if "refname" in owner:
        return ((owner["refname"],),)
    receiver = owner.get("target") or owner.get("var") or (datums[owner["varno"]] if "varno" in owner else {})
    for node in receiver.values():
        return tuple(_variable(each["name"]) for each in node.get("fields", ())) or ((node.get("refname", ""),),)
    return ()


def _pieces(tree: Any, datums: list[Node], conditions: tuple[Node, ...] = ()) -> Iterator[Piece]:
    if isinstance(tree, list):
        for item in tree:
            yield from _pieces(item, datums, conditions)
    elif isinstance(tree, dict):
        inside = (*conditions, *_conditions(tree))
        for value in tree.values():
            for item in value if isinstance(value, list) else [value]:
                if isinstance(item, dict) and "PLpgSQL_expr" in item:
                    pieces = _parsed(item["PLpgSQL_expr"], _receivers(tree, datums))
                    yield from (piece._replace(conditions=conditions) for piece in pieces)
                else:
                    yield from _pieces(item, datums, inside)


def _conditions(statement: Node) -> Iterator[Node]:
    """Those of all its branches, since each decides whether a later one runs."""
    branches = [each["PLpgSQL_if_elsif"] for each in statement.get("elsif_list", ())]
    expressions = [branch.get(key) for branch in (statement, *branches) for key in ("cond", "t_expr")]
    expressions += [each["PLpgSQL_case_when"]["expr"] for each in statement.get("case_when_list", ())]
    for expression in filter(None, expressions):
        yield from (piece.tree for piece in _parsed(expression["PLpgSQL_expr"], ()))


def _parsed(expression: Node, into: tuple[Variable, ...]) -> Iterator[Piece]:
    sql = expression["query"]
    mode = expression.get("parseMode", _STATEMENT)
    if mode >= _ASSIGNMENT:
        assigned = _ASSIGNED.fullmatch(sql)
        if not assigned:
            raise ValueError(sql)
        into = (_variable(assigned["variable"]),)
        sql = assigned["value"]
        if assigned["subscripts"]:
            yield Piece(parse_all(f"SELECT (NULL){assigned['subscripts']}")[0][0]["stmt"])
    for each in parse_all(sql if mode == _STATEMENT else f"SELECT {sql}")[0]:
        yield Piece(each["stmt"], into)
