"""Every buffer keeps the gamma of its merged rows, and fits `next_step_n` to its fields."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import default_collate, default_convert

from fastrl_lite import (
    DatasetReader,
    Mixture,
    NStepSampler,
    ReplayBuffer,
    SimpleStep,
    StepBatch,
    VectorStepper,
    data_loader,
)


def steps(n=6):
    return VectorStepper(["CartPole-v1"], seed=3, n=n)


def merged(gamma):
    return StepBatch.cat(steps().nstep(3).firstlast(gamma))


def stored(rows, **options):
    buffer = ReplayBuffer(50, **options)
    buffer.extend(rows)
    return buffer


def test_merged_rows_of_another_gamma_are_refused_until_it_is_cleared(make_buffer):
    buffer, other = make_buffer(50), merged(0.8)
    buffer.extend(StepBatch.cat(steps()))
    assert buffer.gamma is None
    buffer.extend(merged(0.9))
    buffer.add(StepBatch.cat(steps())[0])
    assert buffer.gamma == pickle.loads(pickle.dumps(buffer)).gamma == buffer.sample(2).merged_gamma == 0.9
    for write in (
        lambda: buffer.extend(other),
        lambda: buffer.extend(list(other)),
        lambda: buffer.extend(other.to("cpu").replace(reward=other.reward)),
        lambda: buffer.add(other[0]),
        lambda: buffer.__setitem__(0, other[0]),
        steps().nstep(3).firstlast(0.8).sink(buffer).run,
    ):
        with pytest.raises(ValueError, match=r"gamma 0\.9 and with gamma 0\.8"):
            write()
    assert buffer.total_added == 13

    buffer.clear()
    assert buffer.gamma is None
    buffer.add(other[0])
    assert buffer.gamma == 0.8
    buffer.clear()
    buffer.add(StepBatch.cat(steps())[0])
    assert buffer.gamma is None
    buffer[0] = other[0]
    assert buffer.gamma == 0.8


@pytest.mark.parametrize("frames", [None, "dedupe"])
def test_copies_and_views_keep_it(tmp_path, redis_server, frames):
    buffer = stored(merged(0.9), frames=frames)
    buffer.save(tmp_path)
    copies = [ReplayBuffer.open(tmp_path), ReplayBuffer.from_state_dict(buffer.state_dict()), stored(buffer[:])]
    copies += [buffer.view(buffer["episode_id"]), buffer.to_store(host="127.0.0.1", port=redis_server.port)]
    assert [copy.gamma for copy in copies] == [copy.sample(1).merged_gamma for copy in copies] == [0.9] * 5


def test_workers_write_it_and_are_held_to_it(tmp_path):
    def fill(gamma):
        pipe = VectorStepper(["CartPole-v1"] * 2, n=8).nstep(3).firstlast(gamma).sink(buffer)
        loader = data_loader(pipe, 2)
        try:
            return {batch.merged_gamma for batch in loader}
        finally:
            loader.close()

    buffer = ReplayBuffer(50, tmp_path)
    assert fill(0.9) == {0.9} and buffer.gamma == 0.9
    with pytest.raises(ValueError, match="gamma"):
        fill(0.8)
    assert len(buffer) == 8


def test_batches_keep_it_and_do_not_mix():
    rows = merged(0.9)
    loose = rows.to("cpu")
    derived = [loose[1:], loose[0], loose.drop("state"), rows[0].replace(reward=1.0), StepBatch.stack(loose)]
    derived += [default_collate(list(rows)), next(loose.minibatches(2, length=2)), StepBatch.cat([loose, *steps()])]
    assert {each.merged_gamma for each in [*derived, pickle.loads(pickle.dumps(loose))]} == {0.9}
    for join in (StepBatch.cat, lambda parts: StepBatch.stack(part[0] for part in parts)):
        for first in (rows, loose):
            with pytest.raises(ValueError, match="gamma"):
                join([first, merged(0.8)])


def test_a_mixture_of_two_gammas_is_refused():
    with pytest.raises(ValueError, match="gamma"):
        Mixture([stored(merged(0.9)), stored(merged(0.8))], [1, 1])
    later, single = ReplayBuffer(50), stored(StepBatch.cat(steps()), sampler=NStepSampler(3, 0.9))
    mixture = Mixture([stored(merged(0.9)), single, later], [1, 1, 1])
    assert mixture.sample(6).merged_gamma == 0.9
    later.extend(merged(0.8))
    with pytest.raises(ValueError, match="gamma"):
        mixture.sample(6)


def test_rows_without_next_step_n_count_as_single_steps_unless_they_look_merged(make_buffer):
    buffer, single = make_buffer(50), StepBatch.cat(steps())
    buffer.extend(single)
    buffer.extend(single.drop("next_step_n"))
    buffer.add(dict(single.drop("next_step_n")[0]))
    assert torch.equal(buffer["next_step_n"], buffer["step_n"] + 1)
    for rows in (merged(1).drop("next_step_n"), dict(merged(0.9).drop("next_step_n"))):
        with pytest.raises(ValueError, match="next_step_n"):
            buffer.extend(rows)
    assert len(buffer) == 13


def test_a_buffer_that_was_made_without_next_step_n_leaves_it_out(make_buffer):
    buffer = make_buffer(50)
    buffer.extend(StepBatch.cat(steps()).drop("next_step_n"))
    steps().nstep(3).firstlast(0.9).sink(buffer).run()
    assert "next_step_n" not in buffer.fields and (len(buffer), buffer.gamma) == (12, 0.9)


def numpy_fields(rows):
    return {name: column.numpy() for name, column in rows.items()}


REBUILT = {
    "dict": dict,
    "items": lambda rows: dict(rows.items()),
    "batch": lambda rows: StepBatch({**rows}),
    "dicts": lambda rows: [dict(step) for step in rows],
    "steps": lambda rows: [SimpleStep(**step) for step in rows],
    "converted": lambda rows: [default_convert(step) for step in rows],
    "arrays": numpy_fields,
    "masked": lambda rows: StepBatch({name: column[rows.step_n > 1] for name, column in rows.items()}),
    "DataFrame": StepBatch.to_pandas,
    "records": lambda rows: rows.to_pandas().to_dict("records"),
}


@pytest.mark.parametrize("gamma", [0.997, 1.0])
@pytest.mark.parametrize("rebuild", REBUILT.values(), ids=REBUILT)
def test_rebuilt_rows_keep_their_gamma(rebuild, gamma):
    assert stored(rebuild(merged(gamma))).gamma == gamma
    assert stored(rebuild(StepBatch.cat(steps()))).gamma is None
    with pytest.raises(ValueError, match=rf"gamma 0\.5 and with gamma {gamma}"):
        stored(merged(0.5)).extend(rebuild(merged(gamma)))


def test_a_dict_that_is_added_keeps_its_gamma():
    for rebuild in (dict, numpy_fields):
        with pytest.raises(ValueError, match=r"gamma 0\.5 and with gamma 0\.9"):
            stored(merged(0.5)).add(rebuild(merged(0.9)[0]))


def test_a_dataframe_keeps_what_discounts_cannot_tell():
    gamma = 1 - 1 / 300
    frame = StepBatch.cat(steps(60).nstep(3).firstlast(gamma)).to_pandas()
    terminal = frame[frame.discount == 0]
    assert stored(frame[:9]).gamma == stored(terminal).gamma == gamma
    assert StepBatch.cat(DatasetReader(frame)).merged_gamma == gamma
    with pytest.raises(ValueError, match=r"gamma 0\.5 and with gamma 0\.99"):
        stored(merged(0.5)).extend(terminal)


def test_a_dataframe_whose_discounts_were_edited_loses_its_gamma():
    frame, other = (StepBatch.cat(steps(60).nstep(3).firstlast(gamma)).to_pandas() for gamma in (0.9, 0.5))
    frame.loc[:4, "discount"] = other.discount[:5]
    with pytest.raises(ValueError, match="gamma="):
        stored(frame)
    frame["reward"], frame["discount"] = other.reward, other.discount
    assert stored(frame).gamma == StepBatch.cat(DatasetReader(frame)).merged_gamma == 0.5


def test_a_dict_of_tensors_keeps_what_discounts_cannot_tell():
    rows = merged(1 - 1 / 300)
    terminal = rows.replace(discount=torch.zeros(len(rows)))
    assert stored(dict(terminal)).gamma == default_convert(terminal[0]).merged_gamma == 1 - 1 / 300


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older releases of torch cannot trace batches")
def test_a_compiled_function_keeps_it_too():
    rows = merged(1 - 1 / 300)
    compiled = torch.compile(
        lambda rows: StepBatch({**rows, "bonus": rows.reward + 1}), fullgraph=True, backend="eager"
    )
    assert [compiled(batch).merged_gamma for batch in (rows, merged(0.5))] == [1 - 1 / 300, 0.5]


def test_rows_that_fit_no_one_gamma_are_refused_until_it_is_given():
    frame = pd.concat([merged(0.8).to_pandas(), merged(0.9).to_pandas()])
    with pytest.raises(ValueError, match="gamma="):
        stored(frame)
    columns = numpy_fields(merged(0.9)) | {"discount": np.linspace(0.1, 0.6, 6, dtype=np.float32)}
    with pytest.raises(ValueError, match="gamma="):
        StepBatch(columns)
    assert stored(StepBatch(columns, gamma=0.9)).gamma == 0.9
    with pytest.raises(ValueError, match="gamma"):
        StepBatch(columns, gamma=2)
