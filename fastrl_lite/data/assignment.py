"""What `batch.reward = x` and `step.reward = x` say. Python's own error would deny that there is such a field."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from fastrl_lite.data.tree import Tree

if TYPE_CHECKING:
    from fastrl_lite.data.step import SimpleStep


def refuse_assignment(noun: str, unpacked: Mapping[str, Tree], name: str, value: object) -> None:
    if name in unpacked and unpacked[name] is value:
        return  # `rows.reward *= 2` has changed the tensor itself
    raise AttributeError(
        f"a {noun}'s fields cannot be assigned to: write {noun} = {noun}.replace({name}=...)"
    ) from None


class StepField:
    """A property for a standard field of a step. A subclass with a `__dict__` may keep its own value under the name.

    A `__setattr__` would serve for every name, but would make steps several times slower to build.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self._name, self._home = name, owner

    def __get__(self, step: "SimpleStep | None", owner: type) -> Tree:
        if step is not None and _has_dict(step) and self._name in vars(step):
            return vars(step)[self._name]
        if owner is not self._home or step is None:  # a subclass may have its own `__getattr__`, or a mixin
            return getattr(super(self._home, owner if step is None else step), self._name)
        try:
            return step[self._name]
        except KeyError:
            raise AttributeError(self._name) from None  # Python goes on to `__getattr__`

    def __set__(self, step: "SimpleStep", value: object) -> None:
        if _has_dict(step):
            vars(step)[self._name] = value
        else:
            refuse_assignment("step", step.unpacked_fields, self._name, value)

    def __delete__(self, step: "SimpleStep") -> None:
        if not _has_dict(step) or self._name not in vars(step):
            raise AttributeError(f"a step's field {self._name!r} cannot be deleted")
        del vars(step)[self._name]


def _has_dict(step: "SimpleStep") -> bool:
    return type(step).__dictoffset__ != 0  # `hasattr` would go through the step's slow `__getattr__`
