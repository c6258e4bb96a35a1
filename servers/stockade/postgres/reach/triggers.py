"""Follows hidden data through a trigger's function and all that it calls, to the columns that it ends up in."""

from collections.abc import Callable, Iterator, Mapping

from msgspec import Struct
from msgspec.structs import replace

from stockade.postgres import syntax
from stockade.postgres.reach import bodies
from stockade.postgres.reach.bodies import Piece
from stockade.postgres.reach.objects import ANY_SCHEMA, Function, Objects, Path
from stockade.postgres.sql import Node, Parsed, nodes
from stockade.postgres.syntax import STAR, Statement
from stockade_policy.tables import Relation, TableAccess

Column = tuple[int, str]  # with its table's oid

_CHANGING = ("InsertStmt", "UpdateStmt", "MergeStmt")


class Taint(Struct):
    """What holds hidden data inside one function."""

    fields: frozenset[str]  # of the trigger's row
    rows: set[str]  # the variables that hold that row
    transition_tables: tuple[str, ...] = ()
    is_decided: bool = False  # whether the function runs at all depends on hidden data
    is_total: bool = False  # it was given a hidden value, so any variable may hold one
    variables: set[str] = set()
    path: Path = ANY_SCHEMA  # the application's is not known


class Flow:
    """For one trigger."""

    def __init__(
        self,
        objects: Objects,
        access: Mapping[int, TableAccess],
        reads_hidden: Callable[[Statement, Path], bool],
        table: Relation,
    ) -> None:
        self._objects = objects
        self._access = access
        self._reads_hidden = reads_hidden
        self._table = table
        self._seen: set[tuple[object, ...]] = set()
        self.sees_hidden = False

    def filled(self, function: Function, taint: Taint) -> Iterator[Column]:
        state = (function.oid, taint.fields, bool(taint.rows), taint.is_decided, taint.is_total, taint.path)
        if function.compiled or state in self._seen:
            return
        self._seen.add(state)
        body = bodies.of(function.definition)
        taint = replace(taint, path=taint.path if body.path is None else body.path, rows={*taint.rows, *body.aliases})
        self.sees_hidden |= bool(body.gap and taint.fields)
        known = -1
        while known != len(taint.variables) + len(taint.rows):  # a loop can carry a value to an earlier line
            known = len(taint.variables) + len(taint.rows)
            for piece in body.pieces:
                yield from self._in_piece(piece, taint)

    def _in_piece(self, piece: Piece, taint: Taint) -> Iterator[Column]:
        conditions = list(map(_without_tests_for_change, piece.conditions))
        is_decided = taint.is_decided or self._has_value(conditions, taint)
        has_value = self._has_value([piece.tree], taint)
        has_row = self._has_row([piece.tree], taint)
        self.sees_hidden |= is_decided or has_value or has_row
        for variable in filter(None, piece.into):
            if len(variable) > 1:  # a field of the row, or of a copy that may be returned in its place
                if is_decided or has_value or has_row:
                    yield self._table.oid, variable[-1]
            elif variable[0] in taint.rows:
                if has_value:
                    yield from ((self._table.oid, column) for column in self._table.columns)
            elif _is_only(piece.tree, taint.rows):
                taint.rows.add(variable[0])
            elif is_decided or has_value or has_row:
                taint.variables.add(variable[0])
        for kind, node in nodes(piece.tree):
            if kind in _CHANGING:
                yield from self._written(node, piece.tree, taint, is_decided)
            elif kind in ("FuncCall", "funccall"):
                yield from self._called(node, taint, is_decided)

    def _called(self, call: Node, taint: Taint, is_decided: bool) -> Iterator[Column]:
        schema, name = ["", *syntax.words_of(call["funcname"])][-2:]
        arguments = call.get("args", [])
        values = [each for each in arguments if not _is_only(each, taint.rows)]
        is_total = self._has_value(values, taint) or self._has_row(values, taint)
        for function in self._objects.named_functions([(schema, name, len(arguments))], taint.path):
            gets_row = len(values) < len(arguments) and not function.compiled
            rows = set(bodies.of(function.definition).parameters) if gets_row else set()
            yield from self.filled(function, Taint(taint.fields, rows, (), is_decided, is_total, set(), taint.path))

    def _written(self, write: Node, whole: Node, taint: Taint, is_decided: bool) -> Iterator[Column]:
        name = (write["relation"].get("schemaname", ""), write["relation"]["relname"])
        around = [node for kind, node in nodes(whole) if kind == "withClause"]
        for target in self._objects.named_relations([name], taint.path).get(name, ()):
            hidden = self._access.get(target.oid, TableAccess()).hidden
            for column, parts in _assignments(write, target):
                parts += around
                if is_decided or self._has_value(parts, taint, hidden) or self._has_row(parts, taint):
                    yield from self._under(target, column)

    def _under(self, target: Relation, column: str) -> Iterator[Column]:
        """A view stores its rows in a table, perhaps under other names."""
        yield target.oid, column
        for table, columns in self._objects.view(target.oid).reads.items() if target.kind == "v" else ():
            for name in [column] if column in columns else columns:
                yield from self._under(table, name)

    def _has_row(self, parts: list[Node], taint: Taint) -> bool:
        """As a whole."""
        references = (reference.words for reference in _surveyed(parts).references)
        is_named = any(words[0] in taint.rows and words[1:] in ((), (STAR,)) for words in references)
        return bool(taint.fields) and (is_named or ("$1" in taint.rows and _surveyed(parts).parameters > 0))

    def _has_value(self, parts: list[Node], taint: Taint, columns: frozenset[str] = frozenset()) -> bool:
        """`columns` are the hidden ones of a table that is in sight without being named in `parts`."""
        statement = _surveyed(parts)
        if taint.is_total and (statement.references or statement.parameters):
            return True
        for words in (reference.words for reference in statement.references):
            if words[0] in taint.rows:
                if taint.fields.intersection(words[1:]):
                    return True
            elif words[0] in taint.variables or words[-1] in columns:
                return True
        for source in statement.sources:
            if source.name[1] in taint.transition_tables and syntax.used_columns(source, taint.fields):
                return True
        return self._reads_hidden(statement, taint.path)


def _surveyed(parts: list[Node]) -> Statement:
    return syntax.survey(Parsed("SelectStmt", "", {"parts": parts}), may_write=True)


def _words(value: Node) -> tuple[str, ...]:
    return syntax.words_of(value.get("ColumnRef", {}).get("fields", []))


def _is_only(tree: Node, rows: set[str]) -> bool:
    """Whether an expression, or a SELECT of one, is just one of these variables."""
    select = tree.get("SelectStmt", {})
    if len(select.get("targetList", ())) == 1 and "fromClause" not in select:
        tree = select["targetList"][0]["ResTarget"]["val"]
    words = _words(tree)
    return bool(words) and words[0] in rows and words[1:] in ((), (STAR,))


def _without_tests_for_change(tree: Node) -> Node:
    """`NEW.x IS DISTINCT FROM OLD.x` tells nothing about the value."""
    left, right = (_words(tree.get("A_Expr", {}).get(side, {})) for side in ("lexpr", "rexpr"))
    if left and right and left[1:] == right[1:] and syntax.words_of(tree["A_Expr"]["name"]) in (("=",), ("<>",)):
        return {}
    rest = dict(tree)
    for key, value in tree.items():
        if isinstance(value, list):
            rest[key] = list(map(_without_tests_for_change, value))
        elif isinstance(value, dict):
            rest[key] = _without_tests_for_change(value)
    return rest


def _assignments(write: Node, target: Relation) -> Iterator[tuple[str, list[Node]]]:
    """Each column that a statement sets, with the parts of the statement that its value rests on."""
    for clause in write.get("mergeWhenClauses", ()):
        when = clause["MergeWhenClause"]
        named = [each["ResTarget"]["name"] for each in when.get("targetList", ())]
        for name in named or (target.columns if "values" in when else ()):
            yield name, [write["sourceRelation"], write["joinCondition"], when]
    update = write.get("onConflictClause", write)
    select = write.get("selectStmt", {}).get("SelectStmt", {})
    for each in update.get("targetList", ()):
        chosen_by = [update.get("whereClause", {}), {"SelectStmt": select}, *write.get("fromClause", ())]
        yield each["ResTarget"]["name"], [each["ResTarget"]["val"], *chosen_by]
    names = [each["ResTarget"]["name"] for each in write["cols"]] if "cols" in write else target.columns
    selected = [each["ResTarget"]["val"] for each in select.get("targetList", ())]
    rest = {key: value for key, value in select.items() if key not in ("valuesLists", "targetList")}
    for row in [row["List"]["items"] for row in select.get("valuesLists", ())] or [selected]:
        for number, name in enumerate(names):
            # After a star, the values no longer line up with the columns.
            spreads = next((n for n, value in enumerate(row[: number + 1]) if syntax.spreads(value)), None)
            values = row[number : number + 1] if spreads is None else row[spreads:]
            if values or "larg" in select:
                yield name, [{"SelectStmt": {**rest, "targetList": values}}]
