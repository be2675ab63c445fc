"""Small files in each robot and goal layout, and videos whose frames show their number.

Episode e is at 100e + k in step k, and takes action k + 1 for a reward of k + 1. Even episodes terminate.
"""

import io
import json
from fractions import Fraction

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

LENGTHS = [3, 1, 4, 2, 2, 2, 2, 2, 2, 2, 3]  # eleven, so that `demo_10` sorts before `demo_2` as text
FPS = 10


def episode(number, length):
    counts = np.arange(1, length + 1)
    is_last = counts == length
    return {
        "obs": np.float32(100 * number + np.arange(length + 1)),
        "actions": np.float32(counts),
        "rewards": np.float32(counts),
        "terminated": is_last & (number % 2 == 0),
        "truncated": is_last & (number % 2 == 1),
    }


EPISODES = [episode(*pair) for pair in enumerate(LENGTHS)]


def joined(make):
    parts = [make(each) for each in EPISODES]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def write_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)
    return path


def by_episode(make):
    return {name.format(at): values for at, each in enumerate(EPISODES) for name, values in make(each).items()}


def robomimic(folder):
    def demo(each):
        dones = np.full(len(each["actions"]), each["terminated"][-1], int)
        arrays = {"obs/x": each["obs"][:-1], "next_obs/x": each["obs"][1:], "states": -each["obs"][:-1], "dones": dones}
        arrays |= {"obs/y": each["actions"], "next_obs/y": each["actions"]}
        arrays |= {"actions": each["actions"], "rewards": each["rewards"], "initial_state/x": np.zeros((1, 2))}
        return {f"data/demo_{{}}/{name}": values for name, values in arrays.items()}

    return write_hdf5(folder / "a.hdf5", by_episode(demo) | {"mask/train": np.array([b"demo_0"])})


def maniskill(folder):
    def trajectory(each):
        flags = {name: np.full(len(each[name]), each[name][-1]) for name in ("terminated", "truncated")}
        return {f"traj_{{}}/{name}": values for name, values in (each | flags | {"env_states/x": each["obs"]}).items()}

    (folder / "a.json").write_text('{"env_info": {}, "episodes": []}')
    write_hdf5(folder / "a.h5", by_episode(trajectory))
    return folder


def d3rlpy_1(folder):
    arrays = joined(lambda each: each | {"obs": each["obs"][:-1]})
    arrays |= {"observations": arrays.pop("obs"), "terminals": np.float32(arrays.pop("terminated"))}
    arrays["episode_terminals"] = arrays["terminals"] + arrays.pop("truncated")
    return write_hdf5(folder / "a.h5", arrays | {"discrete_action": False, "version": "1.0"})


def d3rlpy_2(folder):
    def arrays(each):
        steps = {"observations_{}": each["obs"][:-1], "actions_{}": each["actions"]}
        return steps | {"rewards_{}": each["rewards"][:, None], "terminated_{}": each["terminated"][-1]}

    return write_hdf5(folder / "a.h5", by_episode(arrays) | {"num_episodes": len(EPISODES), "version": "2.1"})


def episode_files(folder):
    for at, each in enumerate(EPISODES):
        np.savez(folder / f"episode_{at}.npz", **each)
    (folder / "meta.json").write_text('{"robot": "arm"}')
    return folder


def dreamer(folder, exorl=False):
    for at, each in enumerate(EPISODES):
        is_terminal, rows = np.append(False, each["terminated"]), np.arange(len(each["obs"]))
        arrays = {"action": np.append(0 if exorl else 9, each["actions"]), "reward": np.append(0, each["rewards"])}
        if exorl:
            arrays |= {"observation": each["obs"], "discount": np.float32(~is_terminal)[:, None]}
        else:
            arrays |= {"x": each["obs"], "is_first": rows == 0, "is_last": rows == rows[-1], "is_terminal": is_terminal}
        np.savez(folder / f"{at}-{len(rows)}.npz", **arrays)
    return folder


def diffusion_policy(folder, name="a.zarr", **options):
    import zarr

    arrays = joined(lambda each: {"state": each["obs"][:-1], "action": each["actions"]})
    store = zarr.storage.ZipStore(folder / name, mode="w") if name.endswith(".zip") else folder / name
    root = zarr.open_group(store, mode="w-", **options)
    data, meta = root.create_group("data"), root.create_group("meta")
    for column, values in arrays.items():
        data.create_array(column, shape=values.shape, dtype=values.dtype, chunks=(7,))[:] = values
    meta.create_array("episode_ends", shape=(len(LENGTHS),), dtype="int64")[:] = np.cumsum(LENGTHS)
    root.store.close()
    return folder / name


def ogbench(folder):
    def arrays(each):
        is_final = np.arange(len(each["obs"])) == len(each["actions"])
        return {"observations": each["obs"], "actions": np.append(each["actions"], 9), "terminals": is_final}

    np.savez(folder / "a.npz", **joined(arrays))
    return folder / "a.npz"


def imitation(folder):
    columns = {"obs": "obs", "acts": "actions", "rews": "rewards"}
    lists = {name: [each[ours].tolist() for each in EPISODES] for name, ours in columns.items()}
    table = pa.table(lists | {"terminal": [bool(each["terminated"][-1]) for each in EPISODES]})
    (folder := folder / "rollouts.npz").mkdir()
    with pa.ipc.new_stream(str(folder / "data-00000-of-00001.arrow"), table.schema) as writer:
        writer.write_table(table, max_chunksize=4)
    for name in ("dataset_info.json", "state.json"):
        (folder / name).write_text('{"citation": ""}')
    return folder


def picture(number):
    """Its top half shows the number's bits as red stripes, and its bottom half is blue."""
    image = np.zeros((32, 96, 3), np.uint8)
    image[:16, :, 0] = 255 * (number >> np.arange(12) & 1).repeat(8)
    image[16:, :, 2] = 255
    return image


def numbers_shown(pictures):
    _, _, height, width = pictures.shape
    assert (pictures[:, 2, -1] > 200).all() and (pictures[:, 0, -1] < 50).all()
    bits = pictures[:, 0, height // 4, width // 24 :: width // 12].numpy() > 127
    return (bits << np.arange(12)).sum(axis=1).tolist()


def encoded(number, kind, as_bgr=False):
    from PIL import Image

    Image.fromarray(picture(number)[..., :: -1 if as_bgr else 1]).save(data := io.BytesIO(), kind)
    return data.getvalue()


def write_video(path, numbers, codec="libx264", options=None):
    import av

    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options={"movflags": "faststart"}) as container:
        options = options or {"g": "7", "bf": "2", "threads": "1"}
        stream = container.add_stream(codec, FPS, options, width=96, height=32)
        for at, number in enumerate(numbers):
            frame = av.VideoFrame.from_ndarray(picture(number), "rgb24")
            frame.pts, frame.time_base = at, Fraction(1, FPS)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def lerobot(folder, version=3, lengths=LENGTHS, state="observation.state"):
    """Each row's picture shows its state. Version 3 has two files of steps, and one video."""
    camera, parts = "observation.images.top", []
    for at, length in enumerate(lengths):
        steps = np.arange(length)
        columns = {state: 100 * at + steps, "action": steps + 1.0, "timestamp": np.float32(steps / FPS)}
        parts.append(
            pa.table(columns | {"frame_index": steps, "episode_index": [at] * length, "task_index": steps % 2})
        )
    (folder / "meta").mkdir(), (data := folder / "data" / "chunk-000").mkdir(parents=True)
    if version == 2:
        pattern = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
        for at, part in enumerate(parts):
            pq.write_table(part, data / f"episode_{at:06d}.parquet")
            write_video(
                folder / pattern.format(episode_chunk=0, video_key=camera, episode_index=at), part[0].to_numpy()
            )
        tasks = [json.dumps({"task_index": at, "task": task}) for at, task in enumerate(["push", "pull"])]
        (folder / "meta" / "tasks.jsonl").write_text("\n".join(tasks))
    else:
        pattern = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
        for at, some in enumerate([parts[:2], parts[2:]]):
            pq.write_table(pa.concat_tables(some), data / f"file-{at:03d}.parquet")
        shown = pa.concat_tables(parts)[0].to_numpy()
        write_video(folder / pattern.format(video_key=camera, chunk_index=0, file_index=0), shown)
        pd.DataFrame({"task_index": [0, 1]}, ["push", "pull"]).to_parquet(folder / "meta" / "tasks.parquet")
        stops = np.cumsum(lengths)
        places = {"from_timestamp": (stops - lengths) / FPS, "to_timestamp": stops / FPS}
        places |= {"chunk_index": 0, "file_index": 0}
        frame = pd.DataFrame({f"videos/{camera}/{name}": values for name, values in places.items()})
        (episodes := folder / "meta" / "episodes" / "chunk-000").mkdir(parents=True)
        frame.assign(episode_index=range(len(lengths))).to_parquet(episodes / "file-000.parquet")
    info = {"fps": FPS, "chunks_size": 1000, "video_path": pattern, "features": {camera: {"dtype": "video"}}}
    (folder / "meta" / "info.json").write_text(json.dumps(info))
    return folder
