"""What a `Stage` was built with: which of its arguments are settings, and which attributes it was only handed."""

import inspect
from collections.abc import Mapping

from fastrl_lite.runtime import plain

_LONGEST_SETTING = 64  # a longer list is data


class Arguments:
    def __init__(self, cls: type, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        named = _by_name(cls, args, kwargs)
        short = {name: value for name, value in named.items() if _length(value) <= _LONGEST_SETTING}
        # An empty list is more likely to be filled than to be a setting.
        self.settings = plain.settings_among(
            {name: tuple(value) if type(value) is list and value else value for name, value in short.items()}
        )
        self.handed_in: set[str] = set()  # the attributes that are the caller's objects
        self._objects = {name: value for name, value in named.items() if not plain.settings_among({name: value})}
        self._names = {id(value): name for name, value in named.items()}

    def leave_out(self, source: object) -> None:
        """A list of items may look like a setting."""
        self.settings.pop(self._names.get(id(source), ""), None)
        self._names = {}

    def note_attributes(self, attributes: Mapping[str, object]) -> None:
        """Call it once the stage is built. The objects are then let go, since not all of them can be pickled."""
        if self._objects:
            objects = set(map(id, self._objects.values()))
            self.handed_in = {name for name, value in attributes.items() if id(value) in objects}
            self._objects = {}


def _by_name(cls: type, args: tuple[object, ...], kwargs: dict[str, object]) -> dict[str, object]:
    signature = inspect.signature(cls.__init__)  # type: ignore[misc]
    try:
        bound = signature.bind(None, *args, **kwargs)
    except TypeError:  # the stage is being unpickled, or `__init__` is about to report the mistake
        return {}
    bound.apply_defaults()
    named: dict[str, object] = {}
    for name, value in list(bound.arguments.items())[1:]:
        kind = signature.parameters[name].kind
        if kind is inspect.Parameter.VAR_KEYWORD:
            named |= value
        elif kind is inspect.Parameter.VAR_POSITIONAL:
            named |= {f"{name}[{position}]": part for position, part in enumerate(value)}
        else:
            named[name] = value
    return named


def _length(value: object) -> int:
    return len(value) if isinstance(value, list | tuple) else 1
