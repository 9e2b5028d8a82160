"""Read the arguments of functions and the flags of commands, in the same way for a release and for today's code."""

import inspect


def arguments_of(function):
    return {
        each.name: [index if each.kind <= each.POSITIONAL_OR_KEYWORD else None, repr(each.default)]
        for index, each in enumerate(inspect.signature(function).parameters.values())
    }


def flags_of(parser, command="logitless"):
    """Each command's flags with their choices. argparse has no public way to list them."""
    found = {command: {}}
    for action in parser._actions:
        if isinstance(action.choices, dict):
            for name, child in action.choices.items():
                found |= flags_of(child, f"{command} {name}")
        else:
            found[command] |= {key: list(action.choices or ()) for key in action.option_strings}
    return found
