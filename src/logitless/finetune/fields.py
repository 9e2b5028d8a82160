"""Check a section of the config against the dataclass that it fills.

The names and types come from the installed transformers and peft, so there is no list of their options to keep up.
"""

import dataclasses
import enum
import math
import re
import types
import typing
from typing import Any, Literal

from logitless.finetune.errors import InputError, brief, suggestion

NUMBER = re.compile(r"[-+]?(\d{1,20}(_\d{1,20})*\.?\d*|\.\d+)([eE][-+]?\d+)?")
TYPE_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "a mapping of keys to values",
}


def checked_fields(values: dict[str, Any], schema: type, where: str) -> dict[str, Any]:
    hints = field_types(schema)
    checked = {}
    for written, value in values.items():
        key = written if written in hints else str(written).lower()
        if key not in hints:
            raise InputError(f"{where}: unknown key {brief(written)}.{suggestion(key, hints)}")
        if key in checked:
            raise InputError(f"{where}: {key!r} is given twice.")
        checked[key] = checked_value(value, hints[key], f"{where}: {key}")
    return checked


def field_types(schema: type) -> dict[str, Any]:
    fields = [field for field in dataclasses.fields(schema) if field.init]
    try:
        hints = typing.get_type_hints(schema)
    except NameError:  # An annotation names a class that its library imports only for type checkers.
        hints = {}
    return {field.name: hints.get(field.name, field.type) for field in fields}


def checked_value(value: Any, hint: Any, where: str) -> Any:
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    options = typing.get_args(hint) if is_union else (hint,)
    for reading in readings(value):
        if any(fits(reading, option) for option in options):
            return reading
    wanted = " or ".join(dict.fromkeys(name for option in options for name in describe(option)))
    advice = " Put it in quotes." if type(value) in (int, float) and set(options) <= {str, types.NoneType} else ""
    raise InputError(f"{where} must be {wanted or 'left out'}, not {brief(value)}.{advice}")


def readings(value: Any) -> list[Any]:
    """List what the writer may have meant: YAML reads `1e3` as a float, and `save_strategy: no` as false."""
    if value is False:
        return [value, "no"]
    if isinstance(value, float) and value.is_integer():
        return [value, int(value)]
    if isinstance(value, str) and NUMBER.fullmatch(value):  # People quote `1e-5`, which other readers take for text.
        return [value, *readings(int(value) if value.isdecimal() else float(value))]
    return [value, value.lower()] if isinstance(value, str) else [value]


def fits(value: Any, hint: Any) -> bool:
    kind, parameters = typing.get_origin(hint) or hint, typing.get_args(hint)
    if kind is Any or isinstance(kind, str | typing.ForwardRef):
        return True
    if kind is Literal:
        return value in parameters
    if kind is float:
        return type(value) in (int, float) and not math.isnan(value)
    if kind is dict and parameters == (str, str):
        return isinstance(value, dict) and all(type(item) is str for pair in value.items() for item in pair)
    if kind is list and parameters in ((str,), (int,), (float,)):
        return isinstance(value, list) and all(fits(item, parameters[0]) for item in value)
    if kind is tuple:
        return isinstance(value, list)
    if dataclasses.is_dataclass(kind):
        return isinstance(value, dict)
    if isinstance(kind, enum.EnumMeta):
        return isinstance(value, str)  # The library's own error lists the members.
    return type(value) is kind


def describe(hint: Any) -> list[str]:
    kind = typing.get_origin(hint) or hint
    if kind is Literal:
        return [repr(choice) for choice in typing.get_args(hint) if "[" not in str(choice)]  # peft lists a pattern too.
    if kind is list and typing.get_args(hint) == (str,):
        return ["a list of names"]
    if kind is list and typing.get_args(hint) == (float,):
        return ["a list of numbers"]
    kind = dict if dataclasses.is_dataclass(kind) else kind
    return [TYPE_NAMES[kind]] if kind in TYPE_NAMES else []
