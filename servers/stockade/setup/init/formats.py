"""Manifests and settings files, as plain dictionaries and lists."""

import json
import os
import re
import tomllib
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any
from xml.etree import ElementTree

import yaml

ERRORS = (ValueError, RecursionError, yaml.YAMLError, ElementTree.ParseError)

_PAIR = re.compile(r"""(?P<key>[^\s=#;][^\s=]*)[\s=]*["']?(?P<value>.*?)["']?""")
_NOT_JSON = re.compile(r'("(?:[^"\\]|\\.)*+"?)|//[^\n]*|/\*.*?(?:\*/|\Z)|,(?=\s*[]}])', re.DOTALL)  # strings stay
_CONDITION = re.compile(r"(?P<key>\w+)(?P<not>!?)=(?P<value>\w+)")


def _pairs(text: str) -> dict[str, str]:
    """Lines of `key = value`, `key value` or a lone key. Sections are ignored."""
    lines = (_PAIR.fullmatch(line.strip()) for line in text.splitlines())
    return {line["key"]: line["value"] for line in lines if line}


def _element(element: ElementTree.Element) -> object:
    if len(element) == 0:
        return (element.text or "").strip()
    children: dict[str, list[object]] = {}
    for child in element:
        children.setdefault(child.tag.rpartition("}")[2], []).append(_element(child))
    return children


_BY_NAME: dict[str, Callable[[str], object]] = {
    "*.json": json.loads,
    "*.jsonc": lambda text: json.loads(_NOT_JSON.sub(r"\1", text)),
    "*.toml": tomllib.loads,
    "*.y*ml": yaml.safe_load,
    ".lintstagedrc": yaml.safe_load,
    "*.xml": lambda text: _element(ElementTree.fromstring(text)),
    "*version": str.split,
}


def parse(path: str, text: str) -> object:
    for glob, parser in _BY_NAME.items():
        if fnmatchcase(os.path.basename(path), glob):
            return parser(text)
    return _pairs(text)


def select(data: object, steps: Sequence[str], key: str = "") -> Iterator[tuple[str, Any]]:
    """Each value at these keys, with its last key. A step is a glob, or a condition such as `default=true`."""
    items = data if isinstance(data, list) else [data]
    for item in items:
        if not steps:
            yield key, item
        elif isinstance(item, dict):
            if condition := _CONDITION.fullmatch(steps[0]):
                value = item.get(condition["key"])
                is_equal = isinstance(value, str | bool) and str(value).lower() == condition["value"]
                if is_equal != bool(condition["not"]):
                    yield from select(item, steps[1:], key)
                continue
            for name, inner in item.items():
                if fnmatchcase(str(name), steps[0]):
                    yield from select(inner, steps[1:], str(name))
