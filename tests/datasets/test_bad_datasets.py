"""Each fault names the file, the column and the row, and nothing is unpickled or fetched."""

import gzip
import json
import multiprocessing
import os
import pickle
import resource
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from dataset_samples import NAMES, columns_of, d4rl, quiet_reader, read, save, steps

from fastrl_lite import DatasetReader, StorageError

FILES = ["npz", "h5", "csv", "tsv.gz", "parquet", "json", "jsonl", "jsonl.gz"]


def refusal(source, **options):
    with pytest.raises((ValueError, StorageError)) as caught:
        read(source, **options)
    return str(caught.value)


@pytest.mark.parametrize("kind", FILES)
def test_a_nan_in_a_flag_and_a_repeated_step(kind, tmp_path):
    path = save(d4rl(timeouts=np.array([0, 0, 0, np.nan, 0, 1])), kind, tmp_path)
    assert f"{path}, row 3" in refusal(path) and "column 'timeouts'" in refusal(path)
    rows = steps([3, 4])
    path = save(columns_of([*rows, rows[4]], *NAMES.values()), kind, tmp_path)
    assert refusal(path, names=NAMES) == (
        f"{path}, row 7: column 't' repeats step 1 of its episode, which is also at {path}, row 4"
    )


@pytest.mark.parametrize("kind", FILES)
def test_a_cut_file(kind, tmp_path):
    path = save(d4rl(note=np.ones(6)), kind, tmp_path)
    whole = path.read_bytes()
    for size in (0, len(whole) // 2 + 1, len(whole) - 5):
        path.write_bytes(whole[:size])
        assert str(path) in refusal(path)


@pytest.mark.parametrize("name", ["observations", "rewards", "timeouts"])
@pytest.mark.parametrize("kind", ["npz", "h5", "batch"])
def test_columns_of_unequal_length(kind, name, tmp_path):
    columns = d4rl(**{name: d4rl()[name][:4]})
    path = tmp_path / "a.json" if kind == "batch" else save(columns, kind, tmp_path)
    if kind == "batch":
        path.write_text(json.dumps({name: values.tolist() for name, values in columns.items()}))
    assert f"{path}, row 4" in refusal(path) and f"column {name!r} has 4 rows, but 'actions' has 6" in refusal(path)


@pytest.mark.parametrize(
    ("columns", "options", "cause"),
    [
        (d4rl(), {"names": {"state": "feature_*"}}, "'feature_*' in names['state'] matches no column. There are 'obs"),
        (d4rl(), {"drop": ["infos"]}, "'infos' in drop matches no column"),
        (d4rl(), {"names": {"reward": "t*"}}, "must be one column"),
        (d4rl(terminals=None, timeouts=None), {}, "cannot be told apart|'episode_id'|time_limit="),
        (d4rl(terminals=None, timeouts=None), {"names": {"reward": "rewards"}}, "cannot be told apart|'episode_id'"),
        (d4rl(timeouts=None, is_last=np.zeros(6)), {}, "'is_last' seems to mark episodes"),
        (d4rl(timeout=np.zeros(6)), {}, "'timeout' or 'timeouts'|names="),
        (d4rl(obs=np.zeros(6)), {}, "'obs' or 'observations'|names="),
        (d4rl(**{"a." * 600: np.zeros(6)}), {}, "nested more than 16|drop="),
        (d4rl(terminals=[0, 0, 0.5, 0, 0, 0]), {}, "row 2: column 'terminals' holds 0.5"),
        (d4rl(rewards=np.ones((6, 2))), {}, "'rewards' has shape (2,)"),
        (d4rl(rewards=[1, 1, 1e39, 1, 1, 1]), {}, "row 2: column 'rewards' holds a value that is no float32"),
        (d4rl(rewards=[1, 2, None, 4, 5, 6]), {}, "row 2: column 'rewards' has no value"),
        (d4rl(observations=[[1]] * 4 + [[1, 2]] * 2), {}, "row 4: column 'observations' differs in shape"),
        (d4rl(next_observations=np.ones((6, 2))), {}, "must have the same parts and shapes"),
        (d4rl(episode_id=["a", "a", None, "b", "b", "b"]), {}, "row 2: column 'episode_id' has no value"),
        (d4rl(step_n=np.arange(6) / 2), {}, "row 1: column 'step_n' holds 0.5"),
        (d4rl(step_n=[0, 1, 1, 0, 1, 2]), {}, "row 2: column 'step_n' repeats step 1"),
        (d4rl(REWARDS=np.ones(6), Rewards=np.ones(6), rewards=None), {}, "could be column"),
        ({name: values[:0] for name, values in d4rl().items()}, {}, "has no rows"),
        (
            d4rl(x=np.ones(6), y=np.ones(6), ny=np.ones(6), nx=np.ones(6)),
            {"names": {"state": ["x", "y"], "next_state": ["nx", "ny"]}},
            "do not pair up",
        ),
    ],
)
def test_bad_columns_and_names(columns, options, cause):
    message = refusal(columns, **options)
    assert "the mapping" in message and all(part in message for part in cause.split("|"))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: "My runs\n" + text, "the first line must be the header"),
        (lambda text: text.replace("101.0", "101,0"), "line 6: the row has 6 cells and the header 5"),
        (lambda text: text.replace("101.0", "n/a"), "row 4 (line 6): column 'observations' holds the text 'n/a'"),
        (lambda text: text.replace("101.0", ""), "row 4 (line 6): column 'observations' has no value"),
        (lambda text: text.replace("101.0", '"101'), "cut short"),
        (lambda text: text.replace(",", ";").replace(".", ","), "holds the text '1,0'"),
        (lambda text: text.replace("timeouts", "rewards"), "several columns named 'rewards'"),
        (lambda text: text + text, "row 6 (line 8)"),
        (lambda text: text.encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_csv_that_cannot_be_read_for_sure(change, cause, tmp_path):
    path = save(d4rl(), "csv", tmp_path)
    changed = change(path.read_text())
    path.write_bytes(changed if isinstance(changed, bytes) else changed.encode())
    assert str(path) in refusal(path) and cause in refusal(path)


def test_bad_sources(tmp_path):
    (tmp_path / "notes.txt").write_text("")
    os.mkfifo(tmp_path / ".pipe.csv")
    assert "is missing" in refusal(tmp_path / "a.csv") and "not a regular file" in refusal(tmp_path / ".pipe.csv")
    assert "holds no file" in refusal(tmp_path) and ".npz" in refusal(tmp_path / "notes.txt")
    assert "nothing is downloaded" in refusal("s3://bucket/a.parquet")
    for source, options in [(3, {}), ([{}], {}), (d4rl(), {"names": ["x"]}), (d4rl(), {"names": {"state": 1}})]:
        with pytest.raises(TypeError, match=r"source must|names must"):
            DatasetReader(source, **options)


def test_files_must_agree_on_their_fields_and_an_extra_must_be_in_all(tmp_path):
    first = save(d4rl(timeouts=None), "npz", tmp_path, "a")
    second, third = save(d4rl(), "npz", tmp_path, "b"), save(d4rl(speed=np.ones(6)), "csv", tmp_path, "c")
    assert f"{second} has column 'timeouts' for 'truncated', and {first} has not" in refusal([first, second])
    with pytest.warns(UserWarning, match="'speed' is not in every file"):
        assert sum(map(len, DatasetReader([second, third]))) == 10
    assert len(read([second, third], drop=["speed"])) == 10
    save(d4rl(observations=np.ones((6, 2))), "npz", tmp_path, "a")
    assert f"{first}, row 0: column 'observations' has shape (2,)" in refusal([second, first])


def test_a_fault_that_only_reading_finds_and_a_file_that_changes(tmp_path):
    columns = {name: np.tile(values, 3).tolist() for name, values in d4rl().items()}
    columns["observations"][16] = None
    pq.write_table(pa.table(columns), path := tmp_path / "a.parquet", row_group_size=6)
    assert f"{path}, row 16: column 'observations' has no value" in refusal(path)
    reader = quiet_reader(path)
    save(d4rl(), "parquet", tmp_path, "a")
    with pytest.raises(StorageError, match="has changed since it was opened"):
        list(reader)


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_nothing_is_unpickled(tmp_path):
    trap = Touches(tmp_path / "unpickled")
    for kind, column in (("npz", np.array([trap] * 6)), ("parquet", np.array([pickle.dumps(trap)] * 6))):
        with pytest.warns(UserWarning, match="left out 1 column: 'infos'.*pickle"):
            assert "infos" not in next(iter(DatasetReader(save(d4rl(infos=column), kind, tmp_path))))
        assert "column 'observations'" in refusal(save(d4rl(observations=column), kind, tmp_path))
    batch = {"obs": "BCJNGGhA", "new_obs": "BCJNGGhA", "actions": [0], "rewards": [1], "eps_id": [1], "dones": [True]}
    (tmp_path / "a.json").write_text(json.dumps(batch))
    assert "compressed pickle, it is never loaded" in refusal(tmp_path / "a.json")
    assert not trap.path.exists()


@pytest.mark.parametrize("link", ["external", "soft", "virtual", "raw"])
def test_hdf5_links_to_other_files_are_not_followed(link, tmp_path):
    other = str(save({"secret": np.arange(6.0)}, "h5", tmp_path, "other"))
    for name in ("extra", "rewards"):
        path = save(d4rl(**{name: None}), "h5", tmp_path)
        with h5py.File(path, "a") as file:
            file["alias"] = h5py.SoftLink("/actions")
            if link == "virtual":
                layout = h5py.VirtualLayout((6,), float)
                layout[:] = h5py.VirtualSource(other, "secret", (6,))
                file.create_virtual_dataset(name, layout)
            elif link == "raw":
                file.create_dataset(name, (6,), float, external=[(other, 0, 48)])
            else:
                file["door"] = h5py.ExternalLink(other, "/")
                file[name] = h5py.SoftLink("/door/secret") if link == "soft" else h5py.ExternalLink(other, "secret")
        if name == "extra":
            assert "extra" not in read(path) and read(path).alias.tolist() == [0, 1, 0, 1, 0]
        else:
            assert "column 'rewards' is" in refusal(path) and "link" in refusal(path)


def past_the_limits(folder):
    """Small files that claim to hold much, each with what its refusal says."""
    with h5py.File(save(d4rl(observations=None), "h5", folder, "wide"), "a") as file:
        file.create_dataset("observations", (6, 1 << 32), np.float32, chunks=(1, 1024))
    with h5py.File(save(d4rl(), "h5", folder, "loop"), "a") as file:
        group = file.create_group("infos")
        group["again"] = group
    claim = save(d4rl(observations=None), "npz", folder, "claim")
    with zipfile.ZipFile(claim, "a") as archive, archive.open("observations.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "<f4", "fortran_order": False, "shape": (6, 1 << 40)})
    for name in ("line.csv.gz", "line.jsonl.gz"):
        (folder / name).write_bytes(gzip.compress(b"1" * (1 << 24)) * 300)
    (folder / "deep.jsonl").write_text('{"a": ' * 20 + "1" + "}" * 20)
    (folder / "deeper.jsonl").write_text('{"a": ' + "[" * 100_000 + "]" * 100_000 + "}")
    (folder / "columns.csv").write_text(",".join(f"c{at}" for at in range(100_001)))
    deep = 1
    for _ in range(20):
        deep = {"a": deep}
    pq.write_table(pa.table({"state": [deep]}), folder / "deep.parquet")
    return {
        "wide.h5": "bytes a row, past the limit",
        "loop.h5": "nested more than 16",
        "claim.npz": "cut short of its shape",
        "line.csv.gz": "line 1: it is past the limit",
        "line.jsonl.gz": "line 1: it is past the limit",
        "deep.jsonl": "nested more than 16",
        "deeper.jsonl": "nested too deep",
        "columns.csv": "limit of 100,000 columns",
        "deep.parquet": "nested more than 16",
    }


@pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="needs Linux to cap memory")
def test_what_is_past_a_limit_is_refused_under_a_memory_cap(tmp_path):
    def capped():
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (500 << 20),) * 2)
        for name, cause in causes.items():
            message = refusal(tmp_path / name)
            assert name in message and cause in message

    causes = past_the_limits(tmp_path)
    child = multiprocessing.get_context("fork").Process(target=capped)
    child.start()
    child.join()
    assert child.exitcode == 0


def test_missing_cells_of_a_dataframe():
    frame = pd.DataFrame(d4rl()).astype({"timeouts": "boolean"}).assign(speed=[1, None] * 3)
    assert read(frame).speed.isnan().tolist() == [False, True, False, True, False]
    frame.loc[4, "timeouts"] = pd.NA
    assert "the DataFrame, row 4: column 'timeouts' has no value" in refusal(frame)
