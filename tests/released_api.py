"""The public interface as plain data. `python tests/released_api.py`, run with a release, prints its fixture."""

import importlib
import inspect
import json

from fastcore.script import anno_parser

from fastrl_lite.commands import COMMANDS

PACKAGES = ["", ".agents", ".buffers", ".data", ".datapipes", ".datapipes.iter", ".datapipes.map", ".distributed"]
PACKAGES += [".envs", ".errors", ".pipes", ".stores"]
SHOWN_IN_THE_MANUAL = {".cli": ["main"], ".datapipes.pipe": ["method"], ".pipes.stage": ["Logic", "Stage"]}


def parameters(function):
    """Each parameter's name, kind and default."""
    found = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, None if p.default is p.empty else default_text(p.default)] for p in found]


def default_text(value):
    return value.__name__ if inspect.isclass(value) else repr(value)


def is_ours(value):
    return getattr(value, "__module__", "").startswith("fastrl_lite")


def members(cls):
    """The parameters of each public method, and None for each other public attribute, that our classes define."""
    names = {name for base in cls.__mro__ if is_ours(base) for name in vars(base)}
    names = {name for name in names if not name.startswith("_") or name == "__init__"}
    names -= {"reinforce_type", "type"}  # torch adds these to every pipe class
    found = {name: getattr(cls, name) for name in sorted(names)}
    return {name: parameters(value) if inspect.isroutine(value) else None for name, value in found.items()}


def describe(value):
    if inspect.isclass(value) and is_ours(value):
        return members(value)
    return {"": parameters(value)} if inspect.isfunction(value) and is_ours(value) else {}


def names():
    found = {}
    for package in [*PACKAGES, *SHOWN_IN_THE_MANUAL]:
        module = importlib.import_module(f"fastrl_lite{package}")
        found[module.__name__] = SHOWN_IN_THE_MANUAL.get(package) or list(module.__all__)
    return found


def signatures():
    found = {}
    for module, exported in names().items():
        for name in exported:
            if not (module.count(".") and f"fastrl_lite.{name}" in found):
                found[f"{module}.{name}"] = describe(getattr(importlib.import_module(module), name))
    return {name: described for name, described in found.items() if described}


def flags(command):
    """Each argument of a command: its default, its choices, and whether it is required."""
    own = inspect.signature(COMMANDS[command]).parameters
    actions = [action for action in anno_parser(COMMANDS[command])._actions if action.dest in own]
    return {
        " ".join(action.option_strings) or action.dest: [
            None if action.required else action.default,
            action.choices and list(action.choices),
            action.required,
        ]
        for action in actions
    }


if __name__ == "__main__":
    parts = {"names": names(), "signatures": signatures(), "flags": {command: flags(command) for command in COMMANDS}}
    blocks = {
        part: [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in found.items()]
        for part, found in parts.items()
    }
    print("{" + ",\n".join(f'"{part}": {{\n' + ",\n".join(lines) + "\n}" for part, lines in blocks.items()) + "}")
