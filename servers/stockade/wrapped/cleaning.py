"""Makes a definition safe to show the model: no text that a reviewer would not see, no secret, and a bounded size."""

import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import unquote

from stockade.calls.tool import Failure
from stockade.wrapped.blanking import redact

Json = dict[str, Any]

MAX_DESCRIPTION = 2000
MAX_TEXT = 500
MAX_SCHEMA = 10_000
MAX_DEPTH = 16

# Control and format characters, surrogates, private and unassigned code points, line and paragraph separators.
_INVISIBLE_CATEGORIES = {"Cc", "Cf", "Cs", "Co", "Cn", "Zl", "Zp"}
# Letters and marks by category, but they show as nothing.
_BLANK = re.compile("[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]")
_ESCAPED_IN_JSON = re.compile("[\x00-\x1f]")

# The keywords of JSON Schema whose keys are names, and then those whose values must not be altered.
_KEYWORDS_WITH_NAMES = {"properties", "patternProperties", "$defs", "definitions", "dependentSchemas", "dependencies"}
_EXACT_KEYWORDS = {
    "enum",
    "const",
    "default",
    "examples",
    "pattern",
    "required",
    "dependentRequired",
    "$ref",
    "$id",
    "$anchor",
}
# With one of these at its top, a schema may refuse a property although it names that property.
_COMPOUND_KEYWORDS = {"$ref", "allOf", "anyOf", "oneOf", "not", "if", "enum", "const"}
_COMPOUND_KEYWORDS |= {"propertyNames", "maxProperties", "patternProperties"}


def visible(text: str) -> str:
    """Remove the characters that a person who reviews the text would not see, and that could hide instructions."""
    if text.isascii() and text.isprintable():
        return text
    text = _BLANK.sub("", text)
    return "".join(char for char in text if char in "\n\t" or unicodedata.category(char) not in _INVISIBLE_CATEGORIES)


def clean(text: str, max_chars: int) -> str:
    """Remove invisible characters, and cut the text to `max_chars` characters."""
    kept = visible(text[: 10 * max_chars])
    return kept if len(kept) <= max_chars and len(text) <= 10 * max_chars else f"{kept[:max_chars]}..."


def _objects(value: Any) -> Iterator[Json]:
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _objects(item)


def _depends_on_draft(schema: Json) -> bool:
    """Return whether the schema would change its meaning without `$schema`, when it is read as JSON Schema 2020-12."""
    return any(
        isinstance(each.get("items"), list)
        or isinstance(each.get("dependencies"), dict)
        or isinstance(each.get("exclusiveMinimum", each.get("exclusiveMaximum")), bool)
        for each in _objects(schema)
    )


def _resolves(schema: Json, reference: str) -> bool:
    start, *steps = unquote(reference).split("/")
    here: Any = schema
    try:
        for step in steps:
            here = here[int(step) if isinstance(here, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return False
    return start == "#"


class Cleaner:
    """Cleans one definition. `notes` says what was changed or left out."""

    def __init__(self, secrets: Sequence[str] = ()) -> None:
        self._secrets = secrets
        self._dropped: list[str] = []  # keywords that were left out of the schema being cleaned
        self.notes: list[str] = []

    def text(self, text: str, max_chars: int) -> str:
        text = redact(text, self._secrets)
        shown = clean(text, max_chars)
        if len(shown) > max_chars:
            self.notes.append(f"A text is cut at {max_chars} characters")
        elif shown != text.replace("\r", ""):
            self.notes.append("Invisible characters are removed")
        return shown

    def input_schema(self, given: Json) -> Json:
        """Return the cleaned schema. Raise `Failure` if it cannot be offered."""
        schema: Json = {"properties": {}} | self._clean_root(given) | {"type": "object"}
        self.notes += [f"`{key}` is left out of a schema, for a secret or invisible character" for key in self._dropped]
        if not _depends_on_draft(schema):  # some clients reject the keyword
            schema.pop("$schema", None)
        return schema

    def output_schema(self, given: object) -> Json | None:
        """Return the cleaned schema, or None. Clients check each result against it, so no part may be left out."""
        try:
            if not isinstance(given, dict) or given.get("type") != "object":
                raise Failure("it does not describe an object")
            schema = self._clean_root(given)
            references = [each["$ref"] for each in _objects(schema) if isinstance(each.get("$ref"), str)]
            if self._dropped:
                raise Failure("a value in it has a secret or an invisible character")
            if not all(_resolves(schema, reference) for reference in references):
                raise Failure("a `$ref` in it leads to no part of it")
            if compound := _COMPOUND_KEYWORDS & schema.keys():
                raise Failure(f"its `{min(compound)}` leaves no place for Stockade's notices")
        except Failure as failure:
            self.notes.append(f"The output schema is left out, since {failure}")
            return None
        return schema

    def _clean_root(self, given: Json) -> Json:
        self._dropped = []
        schema: Json = self._clean_part({key: value for key, value in given.items() if value is not None}, 0)
        properties, required = schema.get("properties", {}), schema.get("required", [])
        if not (
            isinstance(properties, dict)
            and all(isinstance(kind, dict | bool) for kind in properties.values())
            and isinstance(required, list)
            and all(isinstance(name, str) for name in required)
            and isinstance(schema.get("$schema", ""), str)
        ):
            raise Failure("its schema is malformed")
        for name, kind in properties.items():
            if isinstance(kind, bool):  # clients reject the whole list of tools for this spelling
                properties[name] = {} if kind else {"not": {}}
        if len(json.dumps(schema)) > MAX_SCHEMA:
            raise Failure(f"its schema has over {MAX_SCHEMA} characters")
        return schema

    def _clean_part(self, value: Any, depth: int, *, keys_are_names: bool = False) -> Any:
        _require_shallow(depth)
        if isinstance(value, list):
            return [self._clean_part(item, depth + 1) for item in value]
        if not isinstance(value, dict):
            return self.text(value, MAX_TEXT) if isinstance(value, str) else value
        kept = {}
        for key, item in value.items():
            if not self._can_show(key, depth):
                raise Failure("a name in its schema has a secret or an invisible character")
            if keys_are_names or key not in _EXACT_KEYWORDS:
                kept[key] = self._clean_part(
                    item, depth + 1, keys_are_names=not keys_are_names and key in _KEYWORDS_WITH_NAMES
                )
            elif self._can_show(item, depth + 1):
                kept[key] = item
            else:
                self._dropped.append(key)
        return kept

    def _can_show(self, value: Any, depth: int) -> bool:
        """Return whether the value can be shown unchanged: it has no secret and no invisible character."""
        _require_shallow(depth)
        if isinstance(value, str):
            plain = _ESCAPED_IN_JSON.sub("", value)
            return visible(plain) == plain and redact(value, self._secrets) == value
        if isinstance(value, dict):
            value = [*value, *value.values()]
        return not isinstance(value, list) or all(self._can_show(item, depth + 1) for item in value)


def _require_shallow(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise Failure(f"its schema is nested over {MAX_DEPTH} levels")
