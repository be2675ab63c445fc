"""Reading datasets of HalfCheetah's size, with 17 observation and 6 action floats; Parquet both ways; and
robot demonstrations, as HDF5 groups and as LeRobot's videos.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

import av
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
from harness import OURS, Result, memmap, race, repeating, result, timed

from fastrl_lite import DatasetReader, ParquetStorage, ReplayBuffer, StepBatch

ROWS, EPISODE, BATCH = 1_000_000, 1000, 4096
SMALLER = {"h5": 300_000, "parquet": 300_000, "csv": 30_000}  # rows, of which ten times as many are read too
DEMO_STEPS, FPS, CAMERA, PICTURE = 50, 30, "observation.images.top", (96, 96)

pa.set_cpu_count(1)
warnings.filterwarnings("ignore", ".*for want of a next state")


def d4rl_arrays(count: int, has_next: bool = True) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    shapes = {"observations": (17,), "actions": (6,), "rewards": ()} | (
        {"next_observations": (17,)} if has_next else {}
    )
    arrays = {name: rng.random((count, *shape), np.float32) for name, shape in shapes.items()}
    return arrays | {"terminals": np.zeros(count, bool), "timeouts": np.arange(count) % EPISODE == EPISODE - 1}


def to_table(arrays: dict[str, np.ndarray]) -> pa.Table:
    def column(array: np.ndarray) -> pa.Array:
        return pa.FixedSizeListArray.from_arrays(array.ravel(), array.shape[1]) if array.ndim > 1 else pa.array(array)

    return pa.table({name: column(array) for name, array in arrays.items()})


def save(arrays: dict[str, np.ndarray], path: Path) -> None:
    if path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            file.update(arrays)
    elif path.suffix == ".parquet":
        pq.write_table(to_table(arrays), path)
    else:
        flat = {name: array for name, array in arrays.items() if array.ndim == 1}
        for name in ("observations", "actions"):
            flat |= {f"{name}_{axis}": column for axis, column in enumerate(arrays[name].T)}
        pyarrow.csv.write_csv(pa.table(flat), path)


def hdf5() -> Iterator[Result]:
    def ours() -> None:
        DatasetReader(path).sink(ReplayBuffer(ROWS)).run()

    def plain() -> None:
        with h5py.File(path) as file:
            ReplayBuffer(ROWS).extend({name: array[:] for name, array in file.items()})

    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "steps.h5")
        for has_next, work in ((True, ""), (False, ", deriving next states")):
            save(d4rl_arrays(ROWS, has_next), path)
            rivals = {OURS: lambda: timed(ours, ROWS), "h5py and extend": lambda: timed(plain, ROWS)}
            yield from race(f"1M steps of D4RL into a buffer{work}", "rows/s", rivals, {"h5py and extend": 0.5})


def parquet() -> Iterator[Result]:
    batches = list(DatasetReader(d4rl_arrays(ROWS), BATCH))
    rows = StepBatch.cat(batches)
    arrays = {name: rows[name].numpy() for name in rows.fields}
    integers = [name for name, array in arrays.items() if array.dtype.kind == "i"]

    def write() -> None:
        ours.unlink(missing_ok=True)
        with ParquetStorage(ours) as store:
            for batch in batches:
                store.write(batch)

    def write_plainly(**options: object) -> None:
        theirs.unlink(missing_ok=True)
        pq.write_table(to_table(arrays), theirs, **options)

    def read() -> None:
        list(ParquetStorage(ours, read_only=True).scan(BATCH))

    def read_plainly() -> None:
        columns = [column.combine_chunks() for column in pq.read_table(theirs).columns]
        for column in columns:
            (column.flatten() if pa.types.is_nested(column.type) else column).to_numpy(zero_copy_only=False)

    with tempfile.TemporaryDirectory() as directory:
        ours, theirs = Path(directory, "ours.parquet"), Path(directory, "theirs.parquet")
        rivals = {
            OURS: lambda: timed(write, ROWS),
            "pyarrow": lambda: timed(lambda: write_plainly(use_dictionary=integers), ROWS),
            "pyarrow's defaults": lambda: timed(write_plainly, ROWS),
        }
        yield from race("1M such rows to Parquet", "rows/s", rivals, {"pyarrow": 0.7})
        write_plainly(use_dictionary=integers)
        rivals = {OURS: lambda: timed(read, ROWS), "pyarrow": lambda: timed(read_plainly, ROWS)}
        yield from race("1M such rows from Parquet", "rows/s", rivals, {"pyarrow": 0.7})


def save_demos(path: Path, count: int) -> None:
    """As robomimic's files of low-dimensional observations."""
    rng = np.random.default_rng(0)
    widths = {"actions": 7, "states": 32, "obs/object": 10, "obs/eef_pos": 3, "obs/joint_pos": 7}
    demo = {name: rng.random((DEMO_STEPS, width)) for name, width in widths.items()}
    demo |= {"rewards": rng.random(DEMO_STEPS), "dones": np.arange(DEMO_STEPS) == DEMO_STEPS - 1}
    with h5py.File(path, "w") as file:
        file.create_group("data/demo_0").update(demo)
        for number in range(1, count):
            file.copy("data/demo_0", f"data/demo_{number}")


def demonstrations() -> Iterator[Result]:
    def ours(count: int) -> float:
        return timed(lambda: sum(map(len, DatasetReader(paths[count]))), count * DEMO_STEPS)

    def plain(count: int) -> None:
        with h5py.File(paths[count]) as file:
            for demo in file["data"].values():
                arrays = [demo[name][:] for name in ("actions", "states", "rewards", "dones")]
                arrays += [array[:] for array in demo["obs"].values()]

    with tempfile.TemporaryDirectory() as directory:
        paths = {count: Path(directory, f"{count}.hdf5") for count in (1000, 10_000)}
        rates = []
        for count, path in paths.items():
            save_demos(path, count)
            rivals = {OURS: lambda n=count: ours(n), "h5py": lambda n=count: timed(lambda: plain(n), n * DEMO_STEPS)}
            rounds = 5 if count == 1000 else 1
            (found,) = race(f"HDF5 with {count:,} groups", "rows/s", rivals, {"h5py": 0.5}, rounds)
            rates.append(found["ours"])
            yield found
        yield result("HDF5 with 10,000 groups, against 1,000", "time a row", rates[0] / rates[1], at_most=1.2)


def save_lerobot(folder: Path, count: int) -> Path:
    """One episode with a 320x240 video, which has a keyframe every two frames, as LeRobot's have by default."""
    (folder / "meta").mkdir(parents=True)
    (folder / "data").mkdir()
    info = {"fps": FPS, "video_path": "top.mp4", "features": {CAMERA: {"dtype": "video"}}}
    (folder / "meta" / "info.json").write_text(json.dumps(info))
    steps, rng = np.arange(count), np.random.default_rng(0)
    arrays = {name: rng.random((count, 6), np.float32) for name in ("observation.state", "action")}
    arrays |= {"timestamp": np.float32(steps / FPS), "frame_index": steps, "episode_index": 0 * steps}
    pq.write_table(to_table(arrays), folder / "data" / "episode_000000.parquet")
    scene = rng.integers(0, 256, (60, 80, 3), np.uint8).repeat(4, axis=0).repeat(4, axis=1)
    with av.open(folder / "top.mp4", "w") as container:
        stream = container.add_stream("libx264", FPS, {"g": "2", "crf": "30", "preset": "veryfast"})
        stream.width, stream.height = 320, 240
        for step in steps:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(scene, step, axis=1), "rgb24")))
        container.mux(stream.encode())
    return folder


def lerobot() -> Iterator[Result]:
    count, batch_size = 600, 64

    def load() -> None:
        with memmap(count) as buffer:
            DatasetReader(folder, image_size=PICTURE).sink(buffer).run()

    def decode() -> None:
        scaler = av.video.reformatter.VideoReformatter()
        with av.open(folder / "top.mp4") as container:
            for frame in container.decode(video=0):
                scaler.reformat(frame, *PICTURE, "rgb24").to_ndarray()

    def seek() -> None:
        scaler = av.video.reformatter.VideoReformatter()
        with av.open(folder / "top.mp4") as container:
            for step in rng.integers(count, size=batch_size).tolist():
                container.seek(int(step / FPS * av.time_base))
                frame = next(frame for frame in container.decode(video=0) if frame.time > (step - 0.5) / FPS)
                scaler.reformat(frame, *PICTURE, "rgb24").to_ndarray()

    with tempfile.TemporaryDirectory() as directory, memmap(count) as filled:
        folder, rng = save_lerobot(Path(directory, "short"), count), np.random.default_rng(0)
        rivals = {OURS: lambda: timed(load, count), "PyAV": lambda: timed(decode, count)}
        yield from race("a LeRobot folder into a directory, at 96x96", "frames/s", rivals, {"PyAV": 0.8})
        DatasetReader(folder, image_size=PICTURE).sink(filled).run()
        rivals = {OURS: repeating(lambda: filled.sample(batch_size), 50), "seeking": repeating(seek, 1)}
        yield from race("64 of its frames at random", "batches/s", rivals, {"seeking": 20})
        if sys.platform == "linux":
            folders = folder, save_lerobot(Path(directory, "long"), 10 * count)
            runs = (subprocess.check_output([sys.executable, __file__, folder, path]) for path in folders)
            short, long = (json.loads(output)[1] for output in runs)
            yield result("a video of 6,000 frames, against 600", "memory that it adds", long / short, at_most=1.5)


def _kilobytes(name: str) -> int:
    return int(Path("/proc/self/status").read_text().split(f"{name}:")[1].split()[0])


def read_through(warm_up: str, path: str) -> tuple[float, int]:
    """Seconds, and the most resident memory that the read added."""
    sum(map(len, DatasetReader(warm_up)))
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = _kilobytes("VmRSS"), time.perf_counter()
    sum(map(len, DatasetReader(path)))
    return time.perf_counter() - start, _kilobytes("VmHWM") - before


def scaling() -> Iterator[Result]:
    if sys.platform != "linux":
        return
    for suffix, count in SMALLER.items():
        with tempfile.TemporaryDirectory() as directory:
            warm_up, *paths = (Path(directory, f"{rows}.{suffix}") for rows in (EPISODE, count, 10 * count))
            for path in (warm_up, *paths):
                save(d4rl_arrays(int(path.stem), has_next=False), path)
            command = [sys.executable, __file__, warm_up]
            rounds = [[json.loads(subprocess.check_output([*command, path])) for path in paths] for _ in range(3)]
        time_ratio, memory = (statistics.median(large[at] / small[at] for small, large in rounds) for at in (0, 1))
        work = f"read {10 * count:,} rows of .{suffix}, against {count:,}"
        yield result(work, "time a row", time_ratio / 10, at_most=1.2)
        yield result(work, "memory that it adds", memory, at_most=1.5)


if __name__ == "__main__":
    print(json.dumps(read_through(*sys.argv[1:])))
