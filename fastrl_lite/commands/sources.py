"""Where a command reads: any location that `open_store` takes, or a Minari dataset."""

import json
import warnings
from typing import Protocol

from fastrl_lite.commands.progress import progress_bar
from fastrl_lite.datasets.columns import Names
from fastrl_lite.datasets.dataset import Dataset
from fastrl_lite.datasets.store import DatasetStorage, foreign_json_layout, is_dataset
from fastrl_lite.interop.minari.source import MinariSource
from fastrl_lite.interop.sources import BatchSource
from fastrl_lite.locations import Backend, PathOrUrl, parse_location
from fastrl_lite.opening import open_store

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


def open_source(location: str, names: str | None = None, drop: str | None = None, derive: bool = False) -> Place:
    """The last three are the flags of those names. With any of them, a file is read as a dataset."""
    derive = derive or names is not None or drop is not None
    dataset_id = minari_id(location)
    parsed = parse_location(location)
    if derive and (dataset_id is not None or parsed.path is None or parsed.backend is Backend.SQL):
        raise ValueError("--names, --drop and --derive are for data files, not for a database, Redis or Minari")
    if dataset_id is not None:
        return MinariSource(dataset_id)
    if derive or is_dataset(parsed):
        with progress_bar(None, "surveying") as bar:
            dataset = Dataset(location, _parse_names(names or ""), _split(drop or ""), bar.update)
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


def _split(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]
