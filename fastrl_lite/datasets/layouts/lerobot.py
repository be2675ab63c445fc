"""LeRobot 2 and 3: Parquet files of steps under `data/`, and `meta/`, which gives the tasks and the videos."""

import json
import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fastrl_lite.datasets.layouts.base import Candidate, Layout
from fastrl_lite.tables.arrow.parquet import ParquetFile
from fastrl_lite.tables.base import Chunk, DatasetError, DerivedTable, StampedFile, Table, Unreadable, Values
from fastrl_lite.tables.cells import objects_of
from fastrl_lite.tables.inference import numbers_in
from fastrl_lite.tables.pictures import Frame, Video

_MALFORMED = (OSError, ValueError, KeyError, IndexError, TypeError, AttributeError, ZeroDivisionError)


def is_lerobot_folder(path: Path) -> bool:
    return (path / "meta" / "info.json").is_file() and (path / "data").is_dir()


def _open(candidate: Candidate) -> Table | None:
    table = candidate.table
    if not candidate.has("episode_index", "frame_index"):
        return None
    data = next((folder for folder in Path(table.label).parents if folder.name == "data"), None)
    if data is None or not is_lerobot_folder(data.parent):
        return table
    if data not in candidate.shared:
        candidate.shared[data] = _Meta(data.parent)
    return _Steps(table, candidate.shared[data])


class _Meta:
    def __init__(self, root: Path) -> None:
        self._root = root
        try:
            info = json.loads(_read_text(root / "meta" / "info.json"))
            features = info.get("features", {})
            self.cameras = [name for name, feature in features.items() if feature["dtype"] == "video"]
            self._depth_maps = [name for name in self.cameras if _is_depth_map(features[name])]
            self.fps = float(info["fps"]) if self.cameras else 1.0
            if not self.fps > 0:
                raise ValueError(f"'fps' is {self.fps}")
            self._pattern, self._chunk_size = info.get("video_path"), info.get("chunks_size", 1000)
            self.tasks = self._read_tasks()
            self._episodes = self._read_episodes()
        except _MALFORMED as error:
            raise DatasetError(f"{root / 'meta'} cannot be read as LeRobot's: {error!r}") from error

    def _read_tasks(self) -> dict[int, str]:
        lines, table = self._root / "meta" / "tasks.jsonl", self._root / "meta" / "tasks.parquet"
        rows = []
        if table.exists():
            rows = _read_rows(table)
        elif lines.exists():
            rows = [json.loads(line) for line in _read_text(lines).split("\n") if line.strip()]
        # In version 3 the text is a DataFrame's index, which may have no name.
        return {row["task_index"]: str(row["task" if "task" in row else "__index_level_0__"]) for row in rows}

    def _read_episodes(self) -> dict[int, dict[str, Any]]:
        """Version 3 has many episodes in a video, and records where each one starts."""
        wanted = ("chunk_index", "file_index", "from_timestamp", "to_timestamp")
        columns = ["episode_index", *(f"videos/{camera}/{name}" for camera in self.cameras for name in wanted)]
        files = sorted((self._root / "meta" / "episodes").rglob("*.parquet")) if self.cameras else []
        return {row["episode_index"]: row for path in files for row in _read_rows(path, columns)}

    def find_video(self, camera: str, episode: int) -> tuple[Video, float, float]:
        """The video, and the seconds at which the episode starts and stops in it."""
        if camera in self._depth_maps:
            raise DatasetError(f"{self._root}: {camera!r} holds depths, which are not decoded. Give drop=[{camera!r}]")
        try:
            if "{file_index" in self._pattern:
                row = {
                    name.rpartition("/")[2]: value
                    for name, value in self._episodes[episode].items()
                    if name.startswith(f"videos/{camera}/")
                }
                start, stop = float(row["from_timestamp"]), float(row.get("to_timestamp", "inf"))
            else:
                row = {"episode_chunk": episode // self._chunk_size, "episode_index": episode}
                start, stop = 0.0, np.inf
            name = os.path.normpath(self._pattern.format(video_key=camera, **row))
        except _MALFORMED as error:
            what = f"which video has episode {episode} of {camera!r}"
            raise DatasetError(f"{self._root / 'meta'} does not say {what}: {error!r}") from error
        if os.path.isabs(name) or name.startswith(os.pardir):
            raise DatasetError(f"{self._root / 'meta'} names a video outside its folder: {name}")
        if not (self._root / name).exists():
            raise DatasetError(f"{self._root / name} is missing. To read without it, give drop=[{camera!r}]")
        return Video(StampedFile(str(self._root / name)), self.fps), start, stop


def _is_depth_map(feature: dict[str, Any]) -> bool:
    """Such a video holds quantized distances, of which RGB would keep only the top bits."""
    info = feature.get("info") or feature.get("video_info") or {}
    return bool(info.get("is_depth_map") or info.get("video.is_depth_map"))


def _read_text(path: Path) -> str:
    return Path(StampedFile(str(path)).path).read_text(encoding="utf-8-sig")


def _read_rows(path: Path, columns: list[str] | None = None) -> list[dict[str, Any]]:
    file = ParquetFile(StampedFile(str(path)).path)
    wanted = None if columns is None else [name for name in columns if name in file.arrow_schema.names]
    return [row for batch in file.batches(wanted) for row in batch.to_pylist()]


class _Steps(DerivedTable):
    """Adds `task`, and a column of frames for each camera."""

    def __init__(self, table: Table, meta: _Meta) -> None:
        self._meta = meta
        has_tasks = meta.tasks and "task_index" in table.names and "task" not in table.names
        self._added = [*meta.cameras, *(["task"] if has_tasks else [])]
        super().__init__(table, list(dict.fromkeys([*table.names, *self._added])))
        self._videos: dict[str, dict[int, tuple[Video, float, float]]] = {}  # by camera and episode

    def is_uniform(self, name: str) -> bool:
        return name in self._meta.cameras

    def read(self, names: Sequence[str], start: int = 0, texts: Collection[str] = ()) -> Iterator[Chunk]:
        added = [name for name in names if name in self._added]
        self._find_videos([name for name in added if name != "task" and name not in self._videos])
        keys = ["episode_index", "frame_index", "timestamp", "task_index"] if added else []
        stored = [name for name in dict.fromkeys([*names, *keys]) if name in self.table.names and name not in added]
        for chunk in self.table.read(stored, start, texts):
            columns = {name: self._tasks(chunk) if name == "task" else self._frames(chunk, name) for name in added}
            yield chunk._replace(columns=chunk.columns | columns)

    def _find_videos(self, cameras: list[str]) -> None:
        """Those of all rows at once, so that a missing one is an error when the source is opened."""
        chunks = self.table.read(["episode_index"]) if cameras else ()
        episodes = {int(episode) for chunk in chunks for episode in np.unique(self._numbers(chunk, "episode_index"))}
        for camera in cameras:
            self._videos[camera] = {episode: self._meta.find_video(camera, episode) for episode in sorted(episodes)}

    def _tasks(self, chunk: Chunk) -> Values:
        tasks = [self._meta.tasks.get(index) for index in self._numbers(chunk, "task_index").tolist()]
        return Unreadable("has no text in meta/", tasks.index(None)) if None in tasks else objects_of(tasks)

    def _frames(self, chunk: Chunk, camera: str) -> np.ndarray:
        if "timestamp" in chunk.columns:
            times = self._numbers(chunk, "timestamp")
        else:
            times = self._numbers(chunk, "frame_index") / self._meta.fps
        frames = []
        for row, (episode, seconds) in enumerate(zip(self._numbers(chunk, "episode_index").tolist(), times.tolist())):
            video, start, stop = self._videos[camera][episode]
            if not 0 <= seconds < stop - start - 0.5 / video.fps:  # or it would get another episode's picture
                reason = f"is at {seconds:g} s, and {video.file.path} has too few frames of its episode for that"
                raise self.error(chunk, camera, Unreadable(reason, row))
            frames.append(Frame(video, start + seconds))
        return objects_of(frames)

    def _numbers(self, chunk: Chunk, name: str) -> np.ndarray:
        return self.checked(chunk, name, numbers_in(chunk.columns[name], is_needed=True)).reshape(chunk.size)


LEROBOT = Layout(
    "LeRobot",
    _open,
    {"state": "observation", "episode_id": "episode_index", "step_n": "frame_index", "next_success": "next.success"},
)
