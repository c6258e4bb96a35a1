"""What kind a statement is, and what it names."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from stockade.calls.tool import Denied
from stockade.postgres.sql import Node, Parsed, parse
from stockade_policy.decision import deny

Name = tuple[str, str]  # the schema may be empty

WRITES = ("InsertStmt", "UpdateStmt", "DeleteStmt")
STAR = ""  # stands for `*` among a reference's words: no name is empty, but a quoted name can be "*"
SYSTEM_COLUMNS = frozenset({"ctid", "tableoid", "xmin", "xmax", "cmin", "cmax"})
_READ_INSTEAD = "Send one SELECT, VALUES, TABLE, SHOW or EXPLAIN."
_LEAVES = frozenset({"A_Const", "String", "location", "withClause"})
_BRANCHES = (dict, list)
_LISTS = ("ResTarget", "RowExpr")


@dataclass(eq=False)
class Scope:
    """One SELECT, or the write itself."""

    node: Node
    outer: "Scope | None" = None
    ctes: frozenset[str] = frozenset()
    sources: list["Source"] = field(default_factory=list)
    opaque: bool = False  # it uses columns without naming them, as a natural join does


@dataclass(eq=False)
class Source:
    """One place where a table is named."""

    node: Node
    scope: Scope
    is_target: bool  # of a write
    aliases: tuple[str, ...]  # every name by which a column reference may qualify it
    references: list["Reference"] = field(default_factory=list)  # the references that could mean this source

    @property
    def name(self) -> Name:
        return self.node.get("schemaname", ""), self.node["relname"]

    @property
    def alias(self) -> str:
        return self.aliases[0]

    @property
    def renames_columns(self) -> bool:
        return "colnames" in self.node.get("alias", {})

    @property
    def is_used_as_value(self) -> bool:
        """Whether its whole row is used as one value."""
        starred = (self.alias, STAR)
        return any(
            each.words == (self.alias,) or (each.words == starred and not each.in_list) for each in self.references
        )


class Reference(NamedTuple):
    """A column, a whole row or a star."""

    words: tuple[str, ...]
    start: int  # in bytes. It is -1 where the tree does not say, as for the star that `TABLE t` implies.
    scope: Scope
    clause: str  # of its scope, such as `whereClause`
    in_list: bool = False  # where a star stands for several values, and not for one row

    @property
    def is_star(self) -> bool:
        return self.words[-1] == STAR


@dataclass
class Statement(Parsed):
    sources: list[Source] = field(default_factory=list)
    references: list[Reference] = field(default_factory=list)
    functions: set[tuple[str, str, int]] = field(default_factory=set)  # with the number of arguments
    fields: set[str] = field(default_factory=set)  # `(x).f` can be a call of `f(x)`
    function_aliases: set[str] = field(default_factory=set)  # of functions in FROM, which may give no row but a value
    other_aliases: set[str] = field(default_factory=set)  # of subqueries, CTEs, joins and whatever else is not a table
    operators: set[str] = field(default_factory=set)
    types: set[str] = field(default_factory=set)
    arguments: list[tuple[str, list[Node]]] = field(default_factory=list)  # of each call, by the function's name
    settings: list[str] = field(default_factory=list)  # the settings that a SHOW names
    parameters: int = 0  # the highest $n
    options: list[Node] | None = None  # of an EXPLAIN

    @property
    def tables(self) -> list[Name]:
        return sorted({source.name for source in self.sources})

    @property
    def target(self) -> Name:
        """The table that a write changes."""
        relation = self.body["relation"]
        return relation.get("schemaname", ""), relation["relname"]


def _refuse(what: str) -> Denied:
    return Denied(deny("postgres.read-only", f"{what} is not a read", _READ_INSTEAD))


def words_of(nodes: list[Node]) -> tuple[str, ...]:
    return tuple(node["String"]["sval"] if "String" in node else STAR for node in nodes)


def constant(node: Node) -> str | None:
    """Return the text of a string or integer constant, even under a harmless cast: empty for NULL, None for no
    constant.
    """
    if cast := node.get("TypeCast"):
        is_plain = words_of(cast["typeName"]["names"])[-1] in ("text", "regclass")
        return constant(cast["arg"]) if is_plain else None
    value = node.get("A_Const", {})
    if "ival" in value:
        return str(value["ival"].get("ival", 0))
    if "sval" in value or value.get("isnull"):
        return str(value.get("sval", {}).get("sval", ""))
    return None


def ends_in_star(value: Node) -> bool:
    """Whether an item of a select list ends in a star."""
    parts = value.get("ColumnRef", {}).get("fields") or value.get("A_Indirection", {}).get("indirection", [])
    return bool(parts) and "A_Star" in parts[-1]


def used_columns(source: Source, columns: Collection[str]) -> set[str]:
    """Return those of `columns` that the statement could read, however PostgreSQL resolves its names."""
    if source.scope.opaque or source.renames_columns:
        return set(columns)
    used = set()
    for reference in source.references:
        if takes_whole_row(reference, source, columns):
            return set(columns)
        used.add(reference.words[-1])
    return used.intersection(columns)


def takes_whole_row(reference: Reference, source: Source, columns: Collection[str]) -> bool:
    *qualifier, last = reference.words
    if last in columns:
        return False
    if qualifier:  # after a table's name, a word that is not a column is a star or a function of the row
        return last not in SYSTEM_COLUMNS
    return last == STAR or last in source.aliases


def read(sql: str) -> Statement:
    """Parse and survey the SQL. Refuse anything but one statement that only reads."""
    parsed = parse(sql)
    if parsed.kind == "VariableSetStmt":
        raise Denied(deny("postgres.read-only", "SET is not a read", "Give planner options as `settings`."))
    if parsed.kind not in ("SelectStmt", "ExplainStmt", "VariableShowStmt"):
        raise _refuse(parsed.kind.removesuffix("Stmt").removeprefix("Variable").upper())
    if parsed.kind != "ExplainStmt":
        return survey(parsed)
    options = [option["DefElem"] for option in parsed.body.get("options", ())]
    ((kind, body),) = parsed.body["query"].items()
    only_plans_a_write = kind in WRITES and not is_on(options, "analyze") and not is_on(options, "analyse")
    statement = survey(replace(parsed, kind=kind, body=body) if only_plans_a_write else parsed)
    statement.options = options
    return statement


def option_value(option: Node) -> str:
    ((_, value),) = option.get("arg", {"String": {"sval": "on"}}).items()
    return str(next(iter(value.values()), 0))  # the tree leaves a zero out


def is_on(options: list[Node], name: str) -> bool:
    values = [option_value(option).lower() for option in options if option["defname"] == name]
    return any(value not in ("false", "off", "0") for value in values)


class _Place(NamedTuple):
    """Where in the tree a node is."""

    scope: Scope
    clause: str
    in_list: bool = False


_Waiting = list[tuple[str, Any, _Place]]


def survey(parsed: Parsed, *, may_write: bool = False) -> Statement:
    """Collect all that the statement names.

    Unless it `may_write`, refuse anything inside it that is not a plain read.
    """
    statement = Statement(parsed.kind, parsed.text, parsed.body, parsed.row_names)
    if parsed.kind == "VariableShowStmt":
        statement.settings.append(parsed.body["name"])
    waiting: _Waiting = []
    _enter(statement.body, Scope({}), waiting)
    while waiting:
        kind, node, place = waiting.pop()
        if isinstance(node, list):
            waiting += [(kind, item, place) for item in node]
            continue
        if not may_write:
            _require_read(statement, kind)
        if kind in ("lockingClause", "intoClause"):  # the tables that these name are not sources
            continue
        if (kind.endswith("Stmt") and kind[0].isupper()) or (kind in ("larg", "rarg") and "op" in node):
            _enter(node, place.scope, waiting)
        else:
            _note(statement, kind, node, place)
            if kind[0].isupper():  # a node's type, and not a field's name
                place = _Place(place.scope, place.clause, _holds_list(kind, node, place))
            waiting += [(key, value, place) for key, value in _children(node)]
    _attach_references(statement)
    return statement


def _require_read(statement: Statement, kind: str) -> None:
    if kind.endswith("Stmt") and kind not in ("SelectStmt", "selectStmt"):  # the second is a field of INSERT
        raise _refuse(f"the {kind.removesuffix('Stmt').upper()} inside this statement")
    if kind == "intoClause":
        raise _refuse("SELECT INTO")
    if kind == "lockingClause" and statement.kind not in WRITES:
        raise _refuse("locking rows with FOR UPDATE or FOR SHARE")


def _children(node: Node) -> list[tuple[str, Any]]:
    return [(key, value) for key, value in node.items() if key not in _LEAVES and isinstance(value, _BRANCHES)]


def _holds_list(kind: str, node: Node, place: _Place) -> bool:
    return kind in _LISTS and not _names_target_column(node, place)


def _enter(select: Node, outer: Scope, waiting: _Waiting) -> None:
    """Open a scope for the statement, and queue its clauses.

    A CTE shadows a table of the same name only after its own definition, unless it is recursive.
    """
    clause = select.get("withClause", {})
    ctes = [cte["CommonTableExpr"] for cte in clause.get("ctes", ())]
    names = [cte["ctename"] for cte in ctes]
    every = outer.ctes.union(names)
    for index, cte in enumerate(ctes):
        in_sight = every if clause.get("recursive") else outer.ctes.union(names[:index])
        waiting.append(("cte", cte, _Place(Scope({}, outer, in_sight), "withClause")))
    scope = Scope(select, outer, every)
    # The rows that an INSERT adds cannot refer to its target.
    beside = Scope({}, outer, every)
    waiting += ((key, value, _Place(beside if key == "selectStmt" else scope, key)) for key, value in _children(select))


def _note(statement: Statement, kind: str, node: Node, place: _Place) -> None:
    scope = place.scope
    if "relname" in node:
        _note_table(statement, node, place)
    elif kind in ("FuncCall", "funccall"):
        schema, function = ["", *words_of(node["funcname"])][-2:]
        statement.functions.add((schema, function, len(node.get("args", ()))))
        statement.arguments.append((function, node.get("args", [])))
        statement.types.add(function)  # it may be a cast
    elif kind == "ParamRef":
        statement.parameters = max(statement.parameters, node.get("number", 0))
    elif kind == "ColumnRef":
        statement.references.append(Reference(words_of(node["fields"]), node.get("location", 0), *place))
    elif kind == "A_Indirection":
        statement.fields.update(filter(None, words_of(node["indirection"])))
    elif kind == "RangeFunction":
        statement.function_aliases.add(alias_of({kind: node}))
    elif kind in ("RangeSubselect", "RangeTableFunc", "JsonTable"):
        statement.other_aliases.add(alias_of({kind: node}))
    elif kind in ("A_Expr", "SubLink", "SortBy"):
        operator = node.get("name") or node.get("operName") or node.get("useOp", [])
        statement.operators.update(words_of(operator)[-1:])
    elif kind == "typeName":
        statement.types.update(words_of(node["names"])[-1:])
    elif kind == "JoinExpr":
        if node.get("isNatural") or "alias" in node:
            scope.opaque = True
        statement.other_aliases.update(node[key]["aliasname"] for key in ("alias", "join_using_alias") if key in node)
        for word in words_of(node.get("usingClause", [])):
            statement.references.append(Reference((word,), -1, scope, place.clause))
    elif kind in ("ResTarget", "IndexElem") and _names_target_column(node, place):
        words = (_alias(scope.node["relation"]), node["name"])
        statement.references.append(Reference(words, -1, scope, "relation"))


def _names_target_column(node: Node, place: _Place) -> bool:
    """Return whether the node names a column that a write sets, or an upsert's key."""
    return "name" in node and "relname" in place.scope.node.get("relation", {}) and place.clause != "returningList"


def _alias(node: Node) -> str:
    return str(node["alias"]["aliasname"] if "alias" in node else node["relname"])


def alias_of(item: Node) -> str:
    """Return the name of an item of a FROM clause, or an empty string if it has no obvious one."""
    ((kind, node),) = item.items()
    if kind == "RangeTableSample":
        return alias_of(node["relation"])
    if "alias" in node or kind == "RangeVar":
        return _alias(node)
    call = node["functions"][0]["List"]["items"][0].get("FuncCall") if kind == "RangeFunction" else None
    return words_of(call["funcname"])[-1] if call else ""


def _note_table(statement: Statement, node: Node, place: _Place) -> None:
    is_target = place.clause == "relation"  # a write's target is never a CTE
    if "schemaname" not in node and not is_target and node["relname"] in place.scope.ctes:
        statement.other_aliases.add(_alias(node))
        return
    # Other names for the target's row: in an upsert, and in RETURNING since PostgreSQL 18.
    others = ("excluded", "old", "new", *statement.row_names) if is_target else ()
    source = Source(node, place.scope, is_target, (_alias(node), *others))
    statement.sources.append(source)
    place.scope.sources.append(source)


def _attach_references(statement: Statement) -> None:
    """Attach each reference to every source that it could mean. A guess among them could miss a hidden column."""
    for reference in statement.references:
        qualifier = reference.words[-2:-1]
        scope: Scope | None = reference.scope
        while scope:
            for source in scope.sources:
                if not qualifier or qualifier[0] in source.aliases:
                    source.references.append(reference)
            scope = None if reference.words == (STAR,) else scope.outer
