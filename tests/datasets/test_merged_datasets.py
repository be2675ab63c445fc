"""`next_step_n` and the gamma of merged rows, through a `DatasetReader` and other libraries' tables."""

import pandas as pd
import pytest
from toy_envs import assert_same_rows, collect, count, vector_stepper

from fastrl_lite import DatasetReader, ReplayBuffer, StepBatch, open_store

CHAINS = {
    "single": lambda steps: steps,
    "nstep": lambda steps: steps.nstep(3).firstlast(0.5),
    "skip": lambda steps: steps.nskip(3, accumulate=True, gamma=0.5),
    "both": lambda steps: steps.nskip(2, accumulate=True, gamma=0.5).nstep(2).firstlast(0.5),
}


def make_rows(chain):
    return collect(CHAINS[chain](vector_stepper([count([7, 4], "terminated")], 22)))


def read(source, **options):
    return collect(DatasetReader(source, 5, **options))


@pytest.mark.parametrize("chain", CHAINS)
@pytest.mark.parametrize("kind", ["batch", "pandas", "parquet", "jsonl"])
def test_our_own_rows_keep_their_spans_and_their_gamma(kind, chain, tmp_path):
    source = rows = make_rows(chain)
    if kind == "pandas":
        source = rows.to_pandas()
    elif kind != "batch":
        source = tmp_path / f"rows.{kind}"
        with open_store(source) as store:
            store.write(rows)
    got = read(source)
    assert_same_rows(got, rows, ignore=["episode_id"])
    assert got.merged_gamma == (None if chain == "single" else 0.5)


def test_a_table_whose_discounts_show_two_gammas_is_refused(tmp_path):
    other = collect(vector_stepper([count(7, "terminated")], 7).nstep(3).firstlast(0.9))
    frames = make_rows("nstep").to_pandas(), other.replace(episode_id=other.episode_id + 99).to_pandas()
    pd.concat(frames).to_csv(tmp_path / "rows.csv", index=False)
    with pytest.raises(ValueError, match="gamma"):
        read(tmp_path / "rows.csv")


def test_spans_follow_steps_that_are_counted_anew():
    rows = make_rows("nstep")
    frame = rows.replace(step_n=rows.step_n - 1, next_step_n=rows.next_step_n - 1).to_pandas()
    assert_same_rows(read(frame), rows, ignore=["episode_id"])


def test_a_missing_column_is_derived_only_for_single_steps():
    single, merged = make_rows("single"), make_rows("nstep")
    assert read(single.drop("next_step_n").to_pandas()).next_step_n.tolist() == (single.step_n + 1).tolist()
    assert "next_step_n" not in read(merged.drop("next_step_n").to_pandas())
    assert "next_step_n" not in read(merged.drop("next_step_n").replace(discount=single.discount))


@pytest.mark.parametrize("lacking", ["step_n", "next_state", "discount", "total_reward"])
def test_nothing_is_derived_as_if_merged_rows_were_single_steps(lacking):
    with pytest.raises(ValueError, match=f"'{lacking}'"):
        read(make_rows("skip"), drop=[lacking])


def test_a_row_that_spans_no_step_is_refused():
    rows = make_rows("single")
    with pytest.raises(ValueError, match="row 0: column 'next_step_n'"):
        read(rows.replace(next_step_n=rows.step_n))


def test_spans_survive_pandas_and_tensordict():
    rows, buffer = make_rows("nstep"), ReplayBuffer(99)
    buffer.extend(rows.to_pandas())
    assert buffer["next_step_n"].tolist() == rows.next_step_n.tolist()
    pytest.importorskip("tensordict")
    assert_same_rows(StepBatch.from_tensordict(rows.to_tensordict()), rows)
