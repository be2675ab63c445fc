"""Plots and GIFs."""

import numpy as np
import pytest
import torch
from IPython.core.formatters import DisplayFormatter
from PIL import Image, ImageSequence
from pixel_envs import noise, pixels
from toy_envs import collect, count, single_stepper, vector_stepper

from fastrl_lite import FileStorage, ReplayBuffer, StepBatch
from fastrl_lite.interop.plots.charts import plot


def buffer_of(rows, **options):
    (buffer := ReplayBuffer(max(1, len(rows)), **options)).extend(rows)
    return buffer


def bars(axes):
    return {round(bar.get_center()[0], 6): bar.get_height() for bar in axes.patches if bar.get_height()}


def test_the_plot_shows_the_data_of_a_buffer_or_a_store(tmp_path):
    rows = collect(vector_stepper([count([2, 4, 2, 9])], 10, lambda state: (state > 100) * 3))
    (store := FileStorage(tmp_path / "rows.jsonl")).write(rows)
    for figure in (buffer_of(rows).plot(tmp_path / "plot.png"), plot(store)):
        returns, lengths, actions = figure.axes
        assert returns.lines[0].get_xydata().tolist() == [[2, 3], [6, 10], [8, 3]]
        assert bars(lengths) == {2: 2, 4: 1}
        assert bars(actions) == pytest.approx({0: 30, 3: 70})
    assert Image.open(tmp_path / "plot.png").size == (1200, 320)
    assert DisplayFormatter().format(figure)[0]["image/png"]


def test_the_plot_says_which_returns_it_cannot_draw():
    ends = {"episode_id": [1, 2, 3, 4], "terminated": [True] * 4}
    returns = buffer_of(StepBatch(ends | {"total_reward": [1, torch.nan, torch.nan, torch.inf]})).plot().axes[0]
    assert returns.get_title() == "Return of 1 episode\n(not drawn: 2 NaN and 1 infinite)"
    rows = collect(vector_stepper([count(4)], 4).nstep(3).firstlast())
    columns = {name: rows[name] for name in ("episode_id", "reward", "truncated")} | {"step_n": rows.step_n - 1}
    returns, lengths, _ = buffer_of(StepBatch(columns)).plot().axes
    assert not returns.lines and "no total_reward" in returns.texts[0].get_text() and bars(lengths) == {4: 1}


def test_many_episodes_are_averaged_and_many_actions_sampled():
    at = torch.arange(250_000)
    columns = {"episode_id": at // 5, "reward": at // 5, "terminated": at % 5 == 4, "action": at >= 50_000}
    returns, lengths, actions = buffer_of(StepBatch(columns)).plot().axes
    assert returns.get_title() == "Return of 50,000 episodes"
    assert returns.lines[0].get_ydata().tolist() == [5 * (250 * part + 124.5) for part in range(200)]
    assert bars(lengths) == {5: 50_000}
    assert bars(actions) == pytest.approx({0: 20, 1: 80}, abs=1)


def test_each_number_of_a_nested_action_gets_a_panel():
    action = {"gear": torch.tensor([2**62, -(2**62)]), "$_$": (torch.tensor([[0.5, torch.nan]] * 2).bfloat16(),)}
    figure = buffer_of(StepBatch({"action": action | {"joints": torch.full((2, 9), 1e30)}})).plot()
    names = ["action.gear", "action.$_$.0[0]", "", *(f"action.joints[{at}]" for at in range(4))]
    assert [axes.get_xlabel() for axes in figure.axes[2:]] == names
    assert figure.axes[2].get_title() == "Action (first 7 of 12)"
    assert figure._repr_png_().startswith(b"\x89PNG")


@pytest.mark.parametrize("columns", [{}, {"other": [1]}, {"episode_id": [1], "reward": [torch.inf]}])
def test_a_plot_of_nothing_says_so(columns):
    figure = buffer_of(StepBatch(columns)).plot()
    assert [axes.texts[0].get_text()[:3] for axes in figure.axes] == ["no "] * 3


def frames_of(buffer, tmp_path, episode=0, **options):
    buffer.save_gif(tmp_path / "episode.gif", episode, **options)
    with Image.open(tmp_path / "episode.gif") as gif:
        return np.array([frame.convert("RGB") for frame in ImageSequence.Iterator(gif)]), gif.info["duration"]


@pytest.mark.parametrize(
    "change", [lambda p: p, lambda p: p.nstep(2).firstlast(), lambda p: p.nstep(2).flatten_nstep()]
)
def test_a_gif_prefers_the_render_and_finds_its_episode(change, tmp_path):
    envs = [noise(pixels(64, 64), length=length) for length in (4, 2)]
    buffer = buffer_of(collect(change(single_stepper(envs, 4, include_images=True))))
    listed = buffer.episodes()
    for position, length in enumerate(listed.length):
        for episode in (position, position - len(listed), listed.episode_id[position]):
            frames, duration = frames_of(buffer, tmp_path, episode, fps=10)
            assert frames[:, 0, 0].tolist() == [[10 * k, 0, 200] for k in range(length)]
    assert (frames.shape[1:], duration) == ((32, 40, 3), 100)


GRAY = torch.randint(256, (8, 16, 20), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
COLOUR = torch.stack([GRAY, GRAY // 2, 255 - GRAY], -1) // 64 * 64


def stacks(pictures, depth):
    return torch.stack([pictures[at - depth + 1 : at + 1] for at in range(3, 8)])


@pytest.mark.parametrize(
    ("seen", "shown", "frames"),
    [
        (GRAY[3:], GRAY, None),
        (GRAY[3:, None], GRAY, None),
        (GRAY[3:, ..., None], GRAY, None),
        (GRAY[3:] / 255, GRAY, None),
        (GRAY[3:].float(), GRAY, None),
        (COLOUR[3:], COLOUR, None),
        (COLOUR[3:].permute(0, 3, 1, 2), COLOUR, None),
        (torch.cat([COLOUR[3:], torch.full_like(GRAY[3:, ..., None], 255)], -1), COLOUR, None),
        (stacks(GRAY, 3), GRAY, None),
        (stacks(GRAY, 4), GRAY, "compress"),
        (stacks(GRAY, 4).permute(0, 2, 3, 1), GRAY, None),
        (stacks(COLOUR, 2), COLOUR, "dedupe"),
        (stacks(COLOUR.permute(0, 3, 1, 2), 4), COLOUR, None),
    ],
)
def test_pixel_observations_end_with_the_final_one(seen, shown, frames, tmp_path):
    expected = shown[3:] if shown is COLOUR else shown[3:, ..., None].expand(-1, -1, -1, 3)
    for wrap in [lambda x: x] if frames else [lambda x: x, lambda x: {"speed": torch.ones(4, 900), "view": (x,)}]:
        columns = {
            "state": wrap(seen[:-1]),
            "next_state": wrap(seen[1:]),
            "episode_id": [5] * 4,
            "step_n": [1, 2, 3, 4],
        }
        assert np.array_equal(frames_of(buffer_of(StepBatch(columns), frames=frames), tmp_path, 5)[0], expected)


def test_a_gif_that_cannot_be_made_says_why(tmp_path):
    rows = collect(vector_stepper([count(2)], 4))
    plain, seen = buffer_of(rows), buffer_of(rows.replace(image=GRAY[:4]))
    for buffer, episode, fps, error, message in [
        (plain, 0, 30, ValueError, "include_images=True"),
        (buffer_of(rows.replace(state=torch.ones(4, 4, 4))), 0, 30, ValueError, "nor pixel observations"),
        (ReplayBuffer(1), 0, 30, ValueError, "no episode"),
        (seen, 2, 30, ValueError, "nor a position among 2 episodes"),
        (seen, 2**70, 30, ValueError, "neither an episode_id"),
        (seen, 1.0, 30, TypeError, "episode must be an integer"),
        (seen, 0, 0, ValueError, "fps"),
    ]:
        with pytest.raises(error, match=message):
            buffer.save_gif(tmp_path / "never.gif", episode, fps=fps)
    assert not list(tmp_path.iterdir())
