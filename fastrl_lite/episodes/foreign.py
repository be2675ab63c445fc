"""Rows under the field names of other libraries.

Rows may lack most standard fields: with no `next_*` there is none to move, and with no end flags or ids they are one
long episode. But if such a field is there under another name, windows would overlook it and give wrong rows.
An episode id under another name shows exactly when that happens, so only such a window is refused.
"""

import functools
import re

from fastrl_lite.data.schema import Schema

FOLDED = ("reward", "discount")

_OBSERVATION = "(o|s|obs|observations?|states?)"
_NEXT_STATE = re.compile(rf"next|(new_?|next){_OBSERVATION}|{_OBSERVATION}_?(next|new|prime|tp1)|(obs|state)2", re.I)
# Names that tell episodes apart, each with the fields of ours that would do the same.
_ENDS = {
    re.compile(r"time_?outs?|truncateds|truncations?|is_truncated"): ("truncated",),
    re.compile(r"terminals?|terminateds|terminations?|is_terminal"): ("terminated",),
    re.compile(r"(is_|not_)?dones?|is_last|is_first|episode_(start|end)s?"): ("terminated", "truncated"),
}
_EPISODE_ID = re.compile(r"episode|(eps?|episode|traj|trajectory)_(ids?|idx|index|n)")


def is_observation(name: str) -> bool:
    return re.fullmatch(_OBSERVATION, name, re.I) is not None


@functools.lru_cache(maxsize=64)
def foreign_episode_id(schema: Schema) -> str | None:
    """The field that stands for a missing `episode_id`."""
    if "episode_id" in schema.fields:
        return None
    numbers = (leaf.name for leaf in schema.leaves if not leaf.shape and not leaf.varies)
    return next(filter(_EPISODE_ID.fullmatch, numbers), None)


@functools.lru_cache(maxsize=64)
def mixes_episodes(schema: Schema) -> bool:
    """Whether windows would run from one episode into the next, though the rows do tell them apart."""
    return bool(_episode_needs(schema))


def can_merge(schema: Schema) -> bool:
    return not _needs(schema)


def missing_fields_error(schema: Schema) -> ValueError:
    """It lists all that windows and merging need, so that one change to the rows is enough."""
    needs = _needs(schema)
    if name := foreign_episode_id(schema):
        needs.append(f"'episode_id' in place of {name!r}")
    return ValueError(
        f"these rows lack fields that windows and merging need: {'; '.join(needs)}. "
        f"They have {', '.join(schema.fields)}. Add or rename fields first, as with .map and .replace"
    )


def _needs(schema: Schema) -> list[str]:
    needs = [repr(name) for name in FOLDED if name not in schema.fields]
    moved = [name.removeprefix("next_") for name in schema.fields if name.startswith("next_")]
    names_observation = any(map(is_observation, schema.fields))  # or else any field may be it
    if not any(is_observation(name) or not names_observation for name in moved):
        stale = [name for name in schema.fields if _NEXT_STATE.fullmatch(name) and name not in moved]
        needs += [f"'next_state' in place of {name!r}" for name in stale[:1]]
    return needs + _episode_needs(schema)


def _episode_needs(schema: Schema) -> list[str]:
    fields = schema.fields
    if "episode_id" in fields or "step_n" in fields:
        return []
    needs = []
    for name in fields:
        for pattern, ours in _ENDS.items():
            if pattern.fullmatch(name) and fields.keys().isdisjoint(ours):
                needs.append(f"{' and '.join(map(repr, ours))} in place of {name!r}, or else 'episode_id'")
    return needs
