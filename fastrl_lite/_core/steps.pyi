from typing import Any, TypeGuard

from fastrl_lite.data.schema import Schema
from fastrl_lite.data.step import SimpleStep

_Record = bytes | bytearray

class StepRecord:
    """The base of `SimpleStep`. Tensors are slow to build, so between pipes a step is a record, which nobody changes.

    A field is unpacked when it is first read. From then on that tensor is the truth, since its reader may write to it.
    """

    _schema: Schema | None
    _record: _Record
    _gamma: float | None  # only if there is no `_schema` to hold it
    is_collated: bool
    """Whether a DataLoader has given each field a leading axis, so that this is really several rows."""
    unpacked_fields: dict[str, Any]

    def to_record(self) -> tuple[Schema, _Record]:
        """This step as it is now, in a form that no reader of it can change."""

def set_step_class(cls: type[StepRecord]) -> None:
    """Name the class that `new_step` makes."""

def new_step(schema: Schema | None, record: _Record) -> SimpleStep: ...
def is_one_step(item: object) -> TypeGuard[SimpleStep]:
    """Whether it is exactly a `SimpleStep`, and not a collated one."""

def is_packed_step(item: object) -> bool:
    """Whether it is one step of which no field has been read, so that its record is all of it."""

def packed(step: SimpleStep) -> SimpleStep:
    """A step whose record has every field as it is now. It may be `step` itself."""
