"""The PostgreSQL server's table of tools. `worker/main.py` has their handlers."""

from typing import Annotated, Any

from msgspec import Meta, defstruct

from stockade.calls.arguments import Arguments, Text
from stockade.calls.tool import Tool, table
from stockade.postgres import arguments as a
from stockade_policy.model import NamedQuery

# fmt: off
TOOLS = table(
    Tool("query", "Run one read-only SQL statement on PostgreSQL. Gives a JSON list of rows, up to a limit.", a.Query,
         "reads", returns="list[dict]"),
    Tool("list_tables", "List or search the tables and views that can be read, with sizes.", a.ListTables, "reads"),
    Tool("describe_table", "Give a table's columns, keys, indexes, comments and a row estimate.", a.OneTable, "reads"),
    Tool("execute", "Run one INSERT, UPDATE or DELETE and commit it. Only listed tables, and a limited number of rows.",
         a.Execute, "destroys", previews=True, logged_whole=("sql",), returns="dict"),
    Tool("export_query", "Save all rows of one SELECT in a new file. Gives their number and the first few.", a.Export,
         "adds", "long", bound_by=("query",)),
    Tool("diagnose", "Report on the database's slow queries, locks, indexes, vacuum or sizes.", a.Diagnose, "reads",
         bound_by=("query",)),
    # These stand behind the protocol's resources, and are not listed.
    Tool("resources/list", "", a.ListTables, "reads", same_as="list_tables"),
    Tool("resources/read", "", a.OneTable, "reads", same_as="describe_table"),
)
# fmt: on

_TYPES: dict[str, Any] = {"integer": int, "number": float, "boolean": bool, "text": Text}


def named_tool(name: str, query: NamedQuery) -> Tool:
    # A parameter may be called anything, so the fields are numbered and renamed.
    fields: list[Any] = [
        (f"p{index}", _TYPES.get(kind) or Annotated[Text, Meta(description=f"A {kind}.")])
        for index, kind in enumerate(query.parameters.values())
    ]
    if "offset" not in query.parameters:
        fields.append(("offset", a.Offset, 0))
    names = {f"p{index}": parameter for index, parameter in enumerate(query.parameters)}
    arguments: Any = defstruct(name, fields, bases=(Arguments,), rename=names)
    return Tool(name, query.description or f"Run the stored query {name}.", arguments, "reads", returns="list[dict]")
