import re
from html import unescape

import pytest
import torch
from toy_envs import collect, count, vector_stepper

from fastrl_lite import ReplayBuffer, SequenceSampler, StepBatch, VectorStepper

MARKUP = '<img src=x>&"'
TAGS = {"div", "p", "strong", "table", "thead", "tbody", "tr", "th", "td"}


def cells(thing):
    html = thing._repr_html_()
    assert set(re.findall(r"</?(\w+)", html)) <= TAGS
    return [[unescape(cell) for cell in re.findall("<td.*?>(.*?)</td>", row)] for row in html.split("<tr>")[2:]]


def test_a_batch_and_a_buffer_show_fields_shapes_size_and_first_rows():
    rows = StepBatch({"state": {"view": torch.ones(9, 2, 3, dtype=torch.uint8)}, "reward": torch.arange(9).bfloat16()})
    (buffer := ReplayBuffer(1000)).extend(rows)
    for thing, title in ((rows, "StepBatch of 9 rows"), (buffer, "ReplayBuffer in memory: 9 of 1,000 rows")):
        first, view, reward = repr(thing).splitlines()
        assert first.startswith(title) and title in thing._repr_html_()
        assert view.split()[:3] == ["state.view", "uint8[2,", "3]"]
        assert reward.split() == ["reward", "bfloat16", "0", "1", "2"]
        assert cells(thing)[1] == ["reward", "bfloat16", "0", "1", "2", "3", "4"]


def test_a_pipeline_shows_its_chain_and_takes_no_step(tmp_path):
    buffer = ReplayBuffer(10, tmp_path / "run")
    pipe = VectorStepper("CartPole-v1", num_envs=4, seed=7).nstep(3).firstlast(0.5).sink(buffer)
    names, arguments = zip(*cells(pipe))
    assert names == ("VectorStepper", "NStepper", "FirstLastMerger", "StorageSink")
    for name, shown, part in zip(names, arguments, ("'CartPole-v1', num_envs=4, seed=7", "n=3", "gamma=0.5", "run")):
        assert part in shown and f"{name}({shown})" in repr(pipe)
    assert not len(buffer)


def test_names_stay_text_in_html(tmp_path):
    rows = StepBatch({MARKUP: {MARKUP: [1]}})
    (buffer := ReplayBuffer(3, tmp_path / MARKUP)).extend(rows)
    assert cells(rows) == cells(buffer) == [[f"{MARKUP}.{MARKUP}", "int64", "1"]]
    assert MARKUP in unescape(buffer._repr_html_())
    source, sink = cells(VectorStepper([count(3)], info_keys=[MARKUP]).sink(buffer))
    assert MARKUP in source[1] and MARKUP in sink[1]


@pytest.mark.parametrize("show", [repr, lambda thing: thing._repr_html_()])
def test_empty_closed_and_unusual_things_have_a_repr(show, tmp_path):
    buffer = ReplayBuffer(9, tmp_path, sampler=SequenceSampler(2))
    assert "0 of 9 rows" in show(buffer) and "0 rows" in show(StepBatch({}))
    buffer.extend(collect(vector_stepper([count(3)], 3)))
    assert "float32[2]" in show(buffer.sample(4)) and "episode_id" in show(buffer[:0])
    assert "1 row" in show(StepBatch({"grad": torch.ones(1, requires_grad=True), "none": torch.ones(1, 0)}))
    assert "?" in show(buffer[:].to("meta"))
    buffer.close()
    assert "closed" in show(buffer)


def test_names_and_locations_cannot_steer_a_terminal(tmp_path):
    name, spelled = "é\n\x1b[2J\x9b\u202e", r"é\n\x1b[2J\x9b\u202e"
    rows = StepBatch({name: {name: [1]}})
    (buffer := ReplayBuffer(3, tmp_path / name)).extend(rows)
    for thing, lines in ((rows, 2), (rows[0], 1), (buffer, 2)):
        assert f"{spelled}.{spelled}" in repr(thing)
        assert [line.isprintable() for line in repr(thing).split("\n")] == [True] * lines
