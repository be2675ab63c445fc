"""Where a command reads: any location that `open_store` takes, or a Minari dataset."""

import json
import math
import re
import warnings
from typing import Protocol

from fastrl_lite.commands.progress import progress_bar
from fastrl_lite.datasets.columns import Names
from fastrl_lite.datasets.dataset import Dataset
from fastrl_lite.datasets.ends import TimeLimit
from fastrl_lite.datasets.store import DatasetStorage, foreign_json_layout, is_dataset
from fastrl_lite.interop.minari.source import MinariSource
from fastrl_lite.interop.sources import BatchSource
from fastrl_lite.locations import Backend, PathOrUrl, parse_location
from fastrl_lite.opening import open_store
from fastrl_lite.tables.base import DatasetError

_MINARI_PREFIX = "minari:"


class Place(BatchSource, Protocol):
    """An open buffer, store or dataset."""

    @property
    def location(self) -> PathOrUrl | None:
        """With no password in it, so that it can be shown."""

    def close(self) -> None: ...


def minari_id(location: str) -> str | None:
    """The id of the Minari dataset that `location` names, if it names one."""
    return location.removeprefix(_MINARI_PREFIX) if location.startswith(_MINARI_PREFIX) else None


def open_source(
    location: str,
    names: str | None = None,
    drop: str | None = None,
    derive: bool = False,
    time_limit: str | None = None,
    image_size: str | None = None,
) -> Place:
    """All but `location` are the flags of those names. With any of them, a file is read as a dataset."""
    derive = derive or any(flag is not None for flag in (names, drop, time_limit, image_size))
    dataset_id = minari_id(location)
    parsed = parse_location(location)
    if derive and (dataset_id is not None or parsed.path is None or parsed.backend is Backend.SQL):
        raise ValueError(
            "--names, --drop, --derive, --time-limit and --image-size are for data files, not for a database, Redis or "
            "Minari"
        )
    if dataset_id is not None:
        return MinariSource(dataset_id)
    if derive or is_dataset(parsed):
        columns, dropped = _parse_names(names or ""), _split(drop or "")
        limit, size = _parse_time_limit(time_limit), _parse_image_size(image_size)
        with progress_bar(None, "surveying") as bar:
            try:
                dataset = Dataset(location, columns, dropped, bar.update, image_size=size, time_limit=limit)
            except DatasetError as error:
                raise DatasetError(
                    str(error).replace("time_limit=", "--time-limit=").replace("math.inf", "inf")
                ) from error
        return DatasetStorage.open(parsed, dataset)
    if parsed.backend is Backend.JSON and (layout := foreign_json_layout(parsed)):
        advice = f"its objects are read as they are. Pass --derive to read them as {layout.name}'s steps"
        warnings.warn(f"{location}: {advice}", stacklevel=2)
    return open_store(location, read_only=True)


def _parse_names(text: str) -> Names:
    """`state=x,y,action=a` stacks two columns for the state. JSON allows any character in a name."""
    if text.lstrip().startswith("{"):
        try:
            return dict(json.loads(text))
        except ValueError as error:
            raise ValueError(f"--names is not a JSON object: {error}") from error
    columns: dict[str, list[str]] = {}
    field = None
    for part in _split(text):
        if "=" in part:
            field, _, part = (side.strip() for side in part.partition("="))
        if not field or not part:
            raise ValueError(f"--names must be like state=x,y,action=a,episode_id=run, not {text!r}")
        columns.setdefault(field, []).append(part)
    return {field: listed[0] if len(listed) == 1 else listed for field, listed in columns.items()}


def _parse_time_limit(text: str | None) -> TimeLimit:
    if text is None:
        return None
    if text.isdecimal():
        return int(text)
    if text not in ("inf", "all"):
        raise ValueError(f"--time-limit must be a number of steps, inf or all, not {text!r}")
    return math.inf if text == "inf" else "all"


def _parse_image_size(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    size = re.fullmatch(r"(\d+)[x,](\d+)", text)
    if size is None:
        raise ValueError(f"--image-size must be a height and a width, as in 96x128, not {text!r}")
    return int(size[1]), int(size[2])


def _split(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]
