"""Read YAML as people type it."""

import re
from pathlib import Path
from typing import Any

import yaml

from logitless.finetune.errors import InputError, brief
from logitless.finetune.text_files import read_text


class ConfigLoader(yaml.SafeLoader):
    """PyYAML's safe loader, but `1e-5` is a number, `010` is ten, and a repeated key is an error."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"{brief(key.value)} is given twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_integer(self, node: yaml.ScalarNode) -> int:
        return int(node.value) if node.value.isdecimal() else self.construct_yaml_int(node)


ConfigLoader.add_constructor("tag:yaml.org,2002:int", ConfigLoader.construct_integer)
ConfigLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)


def parse_yaml(file: Path) -> dict[str, Any]:
    text = as_typed(read_text(file))
    try:
        values = yaml.load(text, ConfigLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = ", ".join(filter(None, [error.context, error.problem]))
        advice = " Indent with spaces, not tabs." if "'\\t'" in problem else ""
        raise InputError(f"{file}{line}: not valid YAML: {problem}.{advice}") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{file}: not valid YAML: {error}") from error
    if not isinstance(values, dict):
        found = "nothing" if values is None else brief(values)
        raise InputError(f"{file}: expected keys such as `model: ...` and `data: ...`, but found {found}.")
    return values


def as_typed(text: str) -> str:
    """Undo what copying from a page or a chat adds: a code fence, and no-break spaces in the layout."""
    text = re.sub(r"(?m)^```\w*[ \t]*$", "", text)
    return re.sub(r"(?m)^[ \xa0-]*(\w+:[ \xa0]*)?", lambda layout: layout[0].replace("\xa0", " "), text)
