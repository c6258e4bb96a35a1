"""The SQL inside a function that is written in SQL or PL/pgSQL."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import pgparse

from stockade.calls.tool import Failure
from stockade.postgres.reach.objects import Path
from stockade.postgres.sql import IDENTIFIER, Node, nodes, parse, parse_all, unquoted
from stockade.postgres.syntax import constant

Variable = tuple[str, ...]  # such as ("new", "email")

_BUILDS_SQL = {"PLpgSQL_stmt_dynexecute", "PLpgSQL_stmt_dynfors", "dynquery"}
# PL/pgSQL's parse modes for a piece of SQL. From `_ASSIGNMENT` up, the piece begins with a variable.
_STATEMENT = 0
_ASSIGNMENT = 3
_UNKNOWN_FIELD = re.compile(r'"(\w+)\.(\w+)" is not a known variable')
_ALIAS = re.compile(rf"({IDENTIFIER})\s+alias\s+for\s+(?:new|old)\b", re.IGNORECASE)  # the tree leaves these out
_LEAVES_EARLY = {"PLpgSQL_stmt_return", "PLpgSQL_stmt_exit"}
_ASSIGNED = re.compile(r"(?P<variable>[^\[:=]+)(?P<subscripts>\[.*?\])?\s*:?=(?P<value>.*)", re.DOTALL)


class Piece(NamedTuple):
    tree: Node  # one statement, or one expression
    into: tuple[Variable, ...] = ()  # the variables that get its result
    conditions: tuple[Node, ...] = ()  # of the branches and loops that it is in


class Body(NamedTuple):
    pieces: tuple[Piece, ...]
    path: Path  # the function's own search path; without one, it has its caller's
    parameters: tuple[str, ...] = ()  # their names, and `$1`
    aliases: tuple[str, ...] = ()  # for NEW and OLD
    is_bound: bool = False  # its names were resolved when it was made, and are printed as this session would find them
    types: frozenset[str] = frozenset()  # of its variables
    gap: str = ""  # why the pieces are not all that the function runs, if they are not


@lru_cache(maxsize=2000)
def of(definition: str) -> Body:
    """Return the body of the function that `definition`, a CREATE FUNCTION, makes."""
    try:
        return _read(definition)
    except (Failure, pgparse.PGQueryError, ValueError):
        return Body((), None, gap="has a body that cannot be read")


def _read(definition: str) -> Body:
    created = parse(definition).body
    options = [option["DefElem"] for option in created["options"]]
    values = {option["defname"]: option["arg"] for option in options}
    language = values["language"]["String"]["sval"]
    parameters = [each["FunctionParameter"] for each in created.get("parameters", ())]
    defaults = tuple(Piece(parameter["defexpr"]) for parameter in parameters if "defexpr" in parameter)
    body = Body(defaults, _search_path(options), ("$1", *(each["name"] for each in parameters if "name" in each)))
    if language == "plpgsql":
        return _with_plpgsql(body, definition)
    if language != "sql":
        return body._replace(gap=f"is written in {language}")
    if bound := created.get("sql_body"):
        return body._replace(pieces=(*defaults, Piece(bound.get("ReturnStmt", bound))), is_bound=True)
    source = values["as"]["List"]["items"][0]["String"].get("sval", "")
    return body._replace(pieces=(*defaults, *(Piece(each["stmt"]) for each in parse_all(source)[0])))


def _with_plpgsql(body: Body, definition: str) -> Body:
    function = _plpgsql(definition)
    inner = list(nodes(function))
    typed = (node["typname"] for kind, node in inner if kind == "PLpgSQL_type")
    return body._replace(
        pieces=(*body.pieces, *_pieces(function, function["PLpgSQL_function"]["datums"])),
        aliases=tuple(map(unquoted, _ALIAS.findall(definition))),
        types=frozenset(unquoted(word) for name in typed for word in re.findall(IDENTIFIER, name)),
        gap="builds SQL while it runs" if any(kind in _BUILDS_SQL for kind, _ in inner) else "",
    )


def _plpgsql(definition: str) -> Node:
    """Parse a PL/pgSQL function.

    The parser has no catalogue, so it does not know a variable's fields. Where it fails on an assignment to `v.field`,
    it is shown `v /*field*/` instead.
    """
    while True:
        try:
            return dict(pgparse.parse_pgsql(definition)[0])
        except pgparse.PGQueryError as error:
            unknown = _UNKNOWN_FIELD.match(error.message)
            if not unknown:
                raise
            field = rf"({unknown[1]})\.({unknown[2]})\b"
            assigned = rf"((?:;|\b(?:begin|then|else|loop))\s*){field}(?=\s*[=\[])"
            count = 0
            for receiver in (assigned, rf"(\b){field}(?=\s*:=)", rf"(\binto\s+(?:strict\s+)?){field}"):
                definition, found = re.subn(receiver, r"\1\2 /*\3*/", definition, flags=re.IGNORECASE)
                count += found
            if not count:
                raise


def _search_path(options: list[Node]) -> Path:
    settings = (option["arg"]["VariableSetStmt"] for option in options if option["defname"] == "set")
    for setting in settings:
        if setting["name"] == "search_path":
            return tuple(constant(schema) or "" for schema in setting.get("args", ()))
    return None


def _variable(text: str) -> Variable:
    return tuple(map(unquoted, re.findall(IDENTIFIER, text)))


def reference(*words: str) -> Node:
    return {"ColumnRef": {"fields": [{"String": {"sval": word}} for word in words]}}


def _cursor(statement: Node, datums: list[Node]) -> str:
    return str(next(iter(datums[statement.get("curvar", 0)].values())).get("refname", ""))


def _receivers(owner: Node, datums: list[Node]) -> tuple[Variable, ...]:
    """Return the variables that a declaration with a default, a SELECT INTO, a loop or an OPEN assigns to."""
    if "curvar" in owner and "target" not in owner and "var" not in owner:
        return ((_cursor(owner, datums),),)
    if "refname" in owner:
        return ((owner["refname"],),)
    receiver = owner.get("target") or owner.get("var") or (datums[owner["varno"]] if "varno" in owner else {})
    for node in receiver.values():
        return tuple(_variable(each["name"]) for each in node.get("fields", ())) or ((node.get("refname", ""),),)
    return ()


def _pieces(tree: Node, datums: list[Node], conditions: tuple[Node, ...] = ()) -> Iterator[Piece]:
    own = tuple(_conditions(tree))
    for fetch in filter(None, map(tree.get, ("PLpgSQL_stmt_fetch", "PLpgSQL_stmt_forc"))):
        yield Piece(reference(_cursor(fetch, datums)), _receivers(fetch, datums), conditions)
    for value in tree.values():
        inside = (*conditions, *own)
        for item in value if isinstance(value, list) else [value]:
            if not isinstance(item, dict):
                continue
            if "PLpgSQL_expr" in item:
                pieces = _parsed(item["PLpgSQL_expr"], _receivers(tree, datums))
                yield from (piece._replace(conditions=conditions) for piece in pieces)
                continue
            yield from _pieces(item, datums, inside)
            inner = list(nodes(item))
            # After an early exit, its conditions also decide whether the rest runs.
            if any(kind in _LEAVES_EARLY for kind, _ in inner):
                inside += tuple(condition for _, node in inner for condition in _conditions(node))


def _conditions(statement: Node) -> Iterator[Node]:
    """Yield the conditions of all the statement's branches, since each decides whether a later branch runs."""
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
