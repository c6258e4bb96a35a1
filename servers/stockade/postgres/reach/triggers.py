"""Follows hidden data through a trigger's function and all that it calls, to the columns that it ends up in."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from stockade.postgres import syntax
from stockade.postgres.reach import bodies
from stockade.postgres.reach.bodies import Piece
from stockade.postgres.reach.objects import ANY_SCHEMA, Function, Objects, Path
from stockade.postgres.sql import Node, Parsed, nodes
from stockade.postgres.syntax import STAR, Statement
from stockade_policy.tables import Relation, TableAccess


class Column(NamedTuple):
    table: int
    name: str
    is_in_own_row: bool = False  # whether it is in the row for which the trigger runs


_CHANGING = ("InsertStmt", "UpdateStmt", "MergeStmt")


class Taint(Struct):
    """What holds hidden data inside one function."""

    fields: frozenset[str]  # the tainted fields of the trigger's row
    rows: set[str]  # the variables that hold that row
    transition_tables: tuple[str, ...] = ()
    is_decided: bool = False  # whether the function runs at all depends on hidden data
    is_total: bool = False  # it was given a hidden value, so any variable may hold one
    variables: set[tuple[str, ...]] = set()  # the tainted variables, or fields of variables
    path: Path = ANY_SCHEMA  # the application's search path is not known


class Flow:
    """Follows hidden data through one trigger."""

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
        """Yield the columns that the function, or anything that it calls, may fill from hidden data."""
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
        is_decided = (
            taint.is_decided or self._uses_tainted_value(conditions, taint) or self._uses_tainted_row(conditions, taint)
        )
        has_value = self._uses_tainted_value([piece.tree], taint)
        is_tainted = is_decided or has_value or self._uses_tainted_row([piece.tree], taint)
        self.sees_hidden |= is_tainted
        if has_value and _surveyed([piece.tree]).sources:
            taint.variables.add(("found",))
        for variable in filter(None, piece.into):
            if variable[0] not in taint.rows and len(variable) == 1 and _is_only(piece.tree, taint.rows):
                taint.rows.add(variable[0])
            elif variable[0] not in taint.rows and is_tainted:
                taint.variables.add(variable)
            if len(variable) > 1 and is_tainted:  # a field of the row, or of a copy that may be returned in its place
                yield Column(self._table.oid, variable[-1], is_in_own_row=True)
            elif len(variable) == 1 and variable[0] in taint.rows and has_value:
                yield from (Column(self._table.oid, name, is_in_own_row=True) for name in self._table.columns)
        for kind, node in nodes(piece.tree):
            if kind in _CHANGING:
                yield from self._written(node, piece.tree, taint, is_decided)
            elif kind in ("FuncCall", "funccall"):
                yield from self._called(node, taint, is_decided)

    def _called(self, call: Node, taint: Taint, is_decided: bool) -> Iterator[Column]:
        schema, name = ["", *syntax.words_of(call["funcname"])][-2:]
        arguments = call.get("args", [])
        values = [each for each in arguments if not _is_only(each, taint.rows)]
        is_total = self._uses_tainted_value(values, taint) or self._uses_tainted_row(values, taint)
        for function in self._objects.named_functions([(schema, name, len(arguments))], taint.path):
            gets_row = len(values) < len(arguments) and not function.compiled
            rows = set(bodies.of(function.definition).parameters) if gets_row else set()
            yield from self.filled(function, Taint(taint.fields, rows, (), is_decided, is_total, set(), taint.path))

    def _written(self, write: Node, whole: Node, taint: Taint, is_decided: bool) -> Iterator[Column]:
        name = (write["relation"].get("schemaname", ""), write["relation"]["relname"])
        around = [node for kind, node in nodes(whole) if kind == "withClause"]
        for target in self._objects.named_relations([name], taint.path).get(name, ()):
            hidden = self._access.get(target.oid, TableAccess()).hidden
            is_own_row = target == self._table and _is_for_own_row(write.get("whereClause", {}))
            for column, parts in _assignments(write, target, partial(self._expand_star, target=target, taint=taint)):
                parts += around
                if is_decided or self._uses_tainted_value(parts, taint, hidden) or self._uses_tainted_row(parts, taint):
                    yield from (
                        each._replace(is_in_own_row=is_own_row) for each in self._storing_columns(target, column)
                    )

    def _expand_star(self, value: Node, target: Relation, taint: Taint) -> list[Node]:
        """Expand `variable.*` into the variable's fields, if those are known."""
        variable, *rest = _words(value) or ("",)
        fields = {each[1] for each in taint.variables if each[0] == variable and len(each) > 1}
        if rest != [STAR] or not (variable in taint.rows or (fields and fields.issubset(target.columns))):
            return [value]
        columns = self._table.columns if variable in taint.rows else target.columns
        return [bodies.reference(variable, column) for column in columns]

    def _storing_columns(self, target: Relation, column: str) -> Iterator[Column]:
        """Yield the column and, for a view, the columns under it that may store it, perhaps under other names."""
        yield Column(target.oid, column)
        if target.kind != "v":
            return
        for table, columns in self._objects.view(target.oid).reads.items():
            candidates = [column] if column in columns else columns
            for name in candidates:
                yield from self._storing_columns(table, name)

    def _uses_tainted_row(self, parts: list[Node], taint: Taint) -> bool:
        """Return whether `parts` use the trigger's row as a whole, and that row has hidden fields."""
        references = (reference.words for reference in _surveyed(parts).references)
        is_named = any(words[0] in taint.rows and words[1:] in ((), (STAR,)) for words in references)
        return bool(taint.fields) and (is_named or ("$1" in taint.rows and _surveyed(parts).parameters > 0))

    def _uses_tainted_value(self, parts: list[Node], taint: Taint, columns: frozenset[str] = frozenset()) -> bool:
        """Return whether `parts` may use a hidden value.

        `columns` are the hidden columns of a table that is in scope without being named in `parts`.
        """
        statement = _surveyed(parts)
        if taint.is_total and (statement.references or statement.parameters):
            return True
        for words in (reference.words for reference in statement.references):
            if words[0] in taint.rows:
                if taint.fields.intersection(words[1:]):
                    return True
            elif words[-1] in columns or any(_overlaps(words, variable) for variable in taint.variables):
                return True
        # Returns the application's statement, with its values.
        if any(name == "current_query" for name, _ in statement.arguments):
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


def _overlaps(words: tuple[str, ...], variable: tuple[str, ...]) -> bool:
    return all(word in (part, STAR) for word, part in zip(words, variable, strict=False)) and words != (STAR,)


def _references(tree: Node) -> list[tuple[str, ...]]:
    return [syntax.words_of(node["fields"]) for kind, node in nodes([tree]) if kind == "ColumnRef"]


def _sides_of_comparison(tree: Node) -> list[Node]:
    comparison = tree.get("A_Expr", {})
    is_equality = syntax.words_of(comparison.get("name", [])) in (("=",), ("<>",))
    return [comparison.get("lexpr", {}), comparison["rexpr"]] if is_equality else []


def _is_for_own_row(condition: Node) -> bool:
    """Return whether the condition selects the trigger's own row, as `id = NEW.id` does."""
    sides = [_words(side) for side in _sides_of_comparison(condition)]
    return bool(sides) and all(sides) and sides[0][-1] == sides[1][-1] and any(side[0] == "new" for side in sides)


def _without_tests_for_change(tree: Node) -> Node:
    """Remove tests such as `NEW.x IS DISTINCT FROM OLD.x` from the tree, since they reveal nothing of the value."""
    sides = _sides_of_comparison(tree)
    if sides and not any(kind == "A_Expr" for kind, _ in nodes(sides)):
        left, right = map(_references, sides)
        is_both = {words[0] for words in left + right} == {"new", "old"}
        if is_both and [words[1:] for words in left] == [words[1:] for words in right]:
            return {}
    rest = dict(tree)
    for key, value in tree.items():
        if isinstance(value, list):
            rest[key] = list(map(_without_tests_for_change, value))
        elif isinstance(value, dict):
            rest[key] = _without_tests_for_change(value)
    return rest


def _assignments(
    write: Node, target: Relation, expand_star: Callable[[Node], list[Node]]
) -> Iterator[tuple[str, list[Node]]]:
    """Yield each column that a statement sets, with the parts of the statement that its value depends on."""
    for clause in write.get("mergeWhenClauses", ()):
        when = clause["MergeWhenClause"]
        names = [each["ResTarget"]["name"] for each in when.get("targetList", ())]
        if not names and "values" in when:
            names = list(target.columns)
        for name in names:
            yield name, [write["sourceRelation"], write["joinCondition"], when]
    update = write.get("onConflictClause", write)
    select = write.get("selectStmt", {}).get("SelectStmt", {})
    for each in update.get("targetList", ()):
        chosen_by = [update.get("whereClause", {}), {"SelectStmt": select}, *write.get("fromClause", ())]
        yield each["ResTarget"]["name"], [each["ResTarget"]["val"], *chosen_by]
    names = [each["ResTarget"]["name"] for each in write["cols"]] if "cols" in write else list(target.columns)
    selected = [each["ResTarget"]["val"] for each in select.get("targetList", ())]
    rest = {key: value for key, value in select.items() if key not in ("valuesLists", "targetList")}
    value_rows = [row["List"]["items"] for row in select.get("valuesLists", ())] or [selected]
    for written in value_rows:
        row = [part for value in written for part in expand_star(value)]
        for number, name in enumerate(names):
            # After a star, the values no longer line up with the columns.
            first_star = next((n for n, value in enumerate(row[: number + 1]) if syntax.ends_in_star(value)), None)
            values = row[number : number + 1] if first_star is None else row[first_star:]
            if values or "larg" in select:
                yield name, [{"SelectStmt": {**rest, "targetList": values}}]
