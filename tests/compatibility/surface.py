"""What callers rely on, as plain data, and how a later release could take some of it away."""

import click

_PROSE = {"description", "title", "examples", "$schema", "deprecated"}
_UNDERSTOOD = {"type", "enum", "required", "properties", "additionalProperties", "items", "default"}


def commands(command, name="stockade"):
    context = click.Context(command)
    found = {name: {"arguments": [], "options": {}}}
    for parameter in command.params:
        if isinstance(parameter, click.Argument):
            found[name]["arguments"].append(_parameter(parameter))
        else:
            found[name]["options"] |= dict.fromkeys(parameter.opts + parameter.secondary_opts, _parameter(parameter))
    for child in command.list_commands(context) if isinstance(command, click.Group) else ():
        found |= commands(command.get_command(context, child), f"{name} {child}")
    return found


def _parameter(parameter):
    info = parameter.to_info_dict()
    variables = info["envvar"] or []
    facts = {
        "words": 0 if info.get("is_flag") or info.get("count") else info["nargs"],
        "repeats": info["multiple"] or info.get("count"),
        "required": info["required"],
        "variables": [variables] if isinstance(variables, str) else list(variables),
        "type": info["type"]["param_type"],
        "choices": list(info["type"].get("choices", [])),
        "min": info["type"].get("min"),
        "max": info["type"].get("max"),
        "default": info["default"] or None,
    }
    return {key: value for key, value in facts.items() if value is not None and value is not False and value != []}


def command_losses(old, new):
    for flag, before in old["options"].items():
        yield from _parameter_losses(before, new["options"].get(flag), flag)
    for index, before in enumerate(old["arguments"]):
        after = new["arguments"][index] if index < len(new["arguments"]) else None
        yield from _parameter_losses(before, after, f"argument {index + 1}")
    known = [after for flag, after in new["options"].items() if flag in old["options"]]
    added = [after for after in new["options"].values() if after not in known]
    if any(after.get("required") for after in added + new["arguments"][len(old["arguments"]) :]):
        yield "a new parameter is required"


def _parameter_losses(old, new, where):
    if new is None:
        yield f"{where} is gone"
        return
    kept = {
        "words": new["words"] in (old["words"], -1),
        "repeats": new.get("repeats") or not old.get("repeats"),
        "required": old.get("required") or not new.get("required"),
        "variables": set(old.get("variables", [])) <= set(new.get("variables", [])),
        "type": new["type"] in (old["type"], "String"),
        "choices": "choices" not in new or set(old.get("choices", [])) <= set(new["choices"]),
        "min": "min" not in new or ("min" in old and new["min"] <= old["min"]),
        "max": "max" not in new or ("max" in old and new["max"] >= old["max"]),
        "default": "default" not in old or new.get("default") == old["default"],
    }
    yield from (f"{where}: {key} was {old.get(key)} and is {new.get(key)}" for key in kept if not kept[key])


def _forms(schema):
    """The alternatives, each of at most one type."""
    rest = {key: value for key, value in schema.items() if key != "anyOf"}
    if "anyOf" in schema:
        return [form for member in schema["anyOf"] for form in _forms(rest | member)]
    if isinstance(schema.get("type"), list):
        return [schema | {"type": kind} for kind in schema["type"]]
    return [schema]


def schema_losses(old, new, where):
    """How the JSON Schema `new` refuses what `old` accepted, or gives it another default."""
    losses = []
    for form in _forms(old):
        candidates = [other for other in _forms(new) if _takes_type(form, other)]
        attempts = [list(_form_losses(form, other, where)) for other in candidates]
        losses += min(attempts, key=len, default=[f"{where} no longer takes {form.get('type', 'every type')}"])
    return list(dict.fromkeys(losses))


def _takes_type(old, new):
    if "type" not in new or new["type"] == old.get("type"):
        return True
    if "type" not in old and "enum" in old:
        return new["type"] == "string" and all(isinstance(choice, str) for choice in old["enum"])
    return (old.get("type"), new["type"]) == ("integer", "number")


def _form_losses(old, new, where):
    if "enum" in new and ("enum" not in old or any(choice not in new["enum"] for choice in old["enum"])):
        yield f"{where} takes only {new['enum']}"
    if "default" in old and new.get("default") != old["default"]:
        yield f"{where} has another default"
    # A keyword that is not understood here may be a new bound, so it counts as one.
    for keyword in new.keys() - _UNDERSTOOD - _PROSE:
        if new[keyword] != old.get(keyword):
            yield f"{where} has a new {keyword}"
    if old.get("type") == "array":
        yield from schema_losses(old.get("items", {}), new.get("items", {}), f"{where}[]")
    if old.get("type") == "object":
        yield from _object_losses(old, new, where)


def _object_losses(old, new, where):
    for name in set(new.get("required", [])) - set(old.get("required", [])):
        yield f"{where}.{name} is now required"
    for name, before in old.get("properties", {}).items():
        if name in new.get("properties", {}):
            yield from schema_losses(before, new["properties"][name], f"{where}.{name}")
        else:
            yield f"{where}.{name} is gone"
    before, after = (schema.get("additionalProperties", True) for schema in (old, new))
    if before is not False and after is False:
        yield f"{where} takes no other keys"
    elif before is not False and after is not True:
        yield from schema_losses({} if before is True else before, after, f"{where}.*")
