"""Files that only look like a known layout give their own rows, or are refused."""

import numpy as np
import pytest
from dataset_samples import read, save
from toy_envs import table

from fastrl_lite import DatasetReader

SIX = np.arange(6, dtype=np.float32)


def flags(*rows, count=6):
    return np.isin(np.arange(count), rows)


def rlds(actions, rewards):
    columns = {"observation": SIX, "action": np.float32(actions), "reward": np.float32(rewards)}
    return columns | {"is_first": flags(0, 3), "is_last": flags(2, 5), "is_terminal": flags(2)}


@pytest.mark.parametrize("kind", ["npz", "frame"])
@pytest.mark.parametrize("first_reward", [0, 7])
def test_rlds_actions_follow_their_observations(kind, first_reward, tmp_path):
    rows = read(save(rlds([10, 11, 0, 13, 14, 0], [first_reward, 1, 0, 0, 2, 0]), kind, tmp_path))
    assert table(rows) == [(0, first_reward, 1, 1), (1, 1, 2, 0), (3, 0, 4, 1), (4, 2, 5, 1)]
    assert rows.action.tolist() == [10, 11, 13, 14] and rows.terminated.tolist() == [0, 1, 0, 0]


@pytest.mark.parametrize("drop", [[], ["reward"]])
def test_dreamer_with_sparse_rewards_is_known_by_its_first_actions(drop):
    assert read(rlds([0, 11, 12, 0, 14, 15], [0, 0, 1, 0, 0, 0]), drop=drop).action.tolist() == [11, 12, 14, 15]


@pytest.mark.parametrize("rewards", [SIX + 20, flags(2, 5), flags()])
def test_is_first_with_no_dummies_is_refused_until_it_is_named(rewards):
    columns = rlds(SIX + 10, rewards) | {"is_terminal": flags(2, 5)}
    with pytest.raises(ValueError, match=r"names=.*episode_start"):
        DatasetReader(columns)
    rows = read(columns, names={"episode_start": "is_first", "terminated": "is_terminal"})
    assert rows.action.tolist() == (SIX + 10).tolist() and rows.reward.tolist() == rewards.tolist()


@pytest.mark.parametrize("ids", [False, True])
def test_is_first_beside_the_usual_flags_shifts_nothing(ids):
    columns = {"state": SIX, "action": SIX % 3, "reward": SIX % 3, "is_first": flags(0, 3), "terminated": flags(2, 5)}
    columns |= {"episode_id": np.arange(6) // 3, "truncated": flags()} if ids else {}
    rows = read(columns, names={} if ids else {"episode_start": "is_first"})
    assert rows.action.tolist() == rows.reward.tolist() == [0, 1, 2] * 2
    assert rows.next_state.tolist() == [1, 2, 2, 4, 5, 5]


@pytest.mark.parametrize(("dtype", "rewards"), [(int, SIX + 1), (float, SIX + 1), (int, flags(3))])
def test_a_first_action_of_zero_does_not_make_exorl(dtype, rewards, tmp_path):
    columns = {"state": SIX, "action": np.array([0, 1, 1, 0, 1, 1], dtype), "reward": rewards, "discount": np.ones(6)}
    rows = read(save(columns, "npz", tmp_path))
    assert rows.action.tolist() == [0, 1, 1, 0, 1] and rows.reward.tolist() == rewards[:5].tolist()


def d4rl(**others):
    return {"observations": SIX, "actions": SIX + 10, "rewards": SIX + 1, "terminals": flags(1, 5)} | others


@pytest.mark.parametrize("kind", ["npz", "frame", "parquet"])
@pytest.mark.parametrize("masks", [~flags(1, 5), np.ones((6, 3), bool)])
def test_masks_of_other_libraries_leave_terminals_terminal(kind, masks, tmp_path):
    rows = read(save(d4rl(masks=masks), kind, tmp_path))
    assert table(rows) == [(0, 1, 1, 1), (1, 2, 1, 0), (2, 3, 3, 1), (3, 4, 4, 1), (4, 5, 5, 1), (5, 6, 5, 0)]
    assert rows.terminated.tolist() == flags(1, 5).tolist() and rows["masks"].tolist() == masks.tolist()


def test_a_shard_with_such_masks_need_not_hold_an_end(tmp_path):
    for stem, ends in (("a", flags(1, 5)), ("b", flags())):
        save(d4rl(terminals=ends, masks=~ends, next_observations=SIX + 1), "npz", tmp_path, stem)
    assert read(tmp_path).terminated.tolist() == flags(1, 5, count=12).tolist()


def test_masks_that_are_zero_only_at_ends_say_which_are_terminal():
    rows = read(d4rl(masks=~flags(1)))
    assert table(rows) == [(0, 1, 1, 1), (1, 2, 1, 0), (2, 3, 3, 1), (3, 4, 4, 1), (4, 5, 5, 1)]
    with pytest.raises(ValueError, match="names="):
        DatasetReader(d4rl(masks=np.ones(6)))
    assert read(d4rl(masks=np.ones(6)), names={"terminated": "terminals"}).discount.tolist() == [1, 0, 1, 1, 1, 0]
    assert read(d4rl(masks=np.ones(6)), names={"truncated": "terminals"}, time_limit="all").discount.all()


def test_dropped_rewards_lose_no_action():
    rows = read(d4rl(), drop=["rewards"])
    assert rows.action.tolist() == (SIX + 10).tolist() and rows.terminated.tolist() == flags(1, 5).tolist()


@pytest.mark.parametrize("names", [("state", "action"), ("observations", "actions")])
@pytest.mark.parametrize("mark", [{"step_n": [1, 2, 3] * 2}, {"episode_n": [1, 1, 1, 2, 2, 2]}, {"episode": SIX // 3}])
def test_terminals_beside_steps_or_ids_lose_no_action(names, mark, tmp_path):
    rows = read(save(dict.fromkeys(names, SIX) | {"terminals": flags(2, 5)} | mark, "csv", tmp_path))
    assert rows.action.tolist() == SIX.tolist() and rows.step_n.tolist() == [1, 2, 3] * 2


def test_terminals_that_are_never_set_need_a_time_limit(tmp_path):
    source = save({"observations": SIX, "actions": SIX, "terminals": flags()}, "npz", tmp_path)
    with pytest.raises(ValueError, match="time_limit="):
        DatasetReader(source)
    rows = read(source, time_limit=3)
    assert rows.action.tolist() == SIX.tolist() and rows.truncated.tolist() == flags(2, 5).tolist()


GRID = 100 * np.arange(2)[:, None] + SIX  # two episodes
ENDS = np.stack([flags(2), flags(5)])


def grid(states, **others):
    return {"observations": states[..., None], "actions": states, "rewards": states} | others


@pytest.mark.parametrize(
    "others",
    [
        {},
        {"next_observations": GRID.T[..., None] + 1},
        {"dones": ENDS.T},
        {"episode_starts": np.stack([flags(0), flags(0)]).T},
        {"episode_id": GRID.T // 100},
    ],
)
def test_steps_by_envs_are_not_episodes_by_steps(others):
    with pytest.raises(ValueError, match=r"names=.*env_id"):
        DatasetReader(grid(GRID.T, **others))


def test_steps_by_envs_are_read_as_the_error_says():
    rows = read({name: GRID.T.ravel() for name in ("obs", "action", "reward")} | {"env_id": [0, 1] * 6}, time_limit=6)
    assert rows.state.tolist() == GRID[:, :-1].ravel().tolist() == (rows.next_state - 1).tolist()


@pytest.mark.parametrize("others", [{"episode_id": np.indices((6, 2))[0]}, {"timeouts": np.indices((6, 2))[1]}])
def test_marks_vouch_for_episodes_that_are_much_alike(others):
    assert table(read(grid(GRID.T, **others)), "state", "next_state") == [([k], [k + 100]) for k in range(6)]


@pytest.mark.parametrize(
    "others",
    [{"terminated": ENDS}, {"terminated": ENDS.cumsum(1)}, {"mask": GRID % 100 < [[3], [6]]}, {"lengths": [3, 6]}],
)
def test_padding_is_never_given_as_steps(others):
    with pytest.raises(ValueError, match=r"padded.*names="):
        DatasetReader(grid(GRID, **others))


def test_dropped_vector_rewards_make_no_grid():
    assert read(d4rl(actions=GRID.T, rewards=GRID.T), drop=["rewards"]).action.tolist() == GRID.T.tolist()


def test_grids_with_next_states_or_no_rewards(tmp_path):
    rows = read(grid(GRID, next_observations=GRID[..., None] + 1, mask=np.ones((2, 6))))
    assert rows.action.tolist() == GRID.ravel().tolist() == read(grid(GRID), drop=["rewards"]).action.tolist()
    with pytest.raises(ValueError, match="names="):
        DatasetReader(save({"observations": np.ones((2, 4, 3)), "actions": np.ones((2, 4, 2))}, "npz", tmp_path))


@pytest.mark.parametrize("kind", ["npz", "h5"])
def test_lengths_divide_a_file(kind, tmp_path):
    rows = read(save({"states": SIX, "actions": SIX, "traj_lengths": np.array([2, 4])}, kind, tmp_path))
    assert rows.step_n.tolist() == [1, 2, 1, 2, 3, 4] and rows.action.tolist() == SIX.tolist()


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("first", flags(0, 3)),
        ("masks", ~flags(2, 5)),
        ("sizes", [2, 4]),
        ("splits", [3, 6]),
        ("starts", [0, 3]),
        ("timestep", [0, 1, 2] * 2),
        ("traj", [0, 0, 0, 1, 1, 1]),
    ],
)
def test_a_file_of_several_episodes_is_not_taken_for_one(name, values, tmp_path):
    source = save({"obs": SIX, "actions": SIX, "rewards": SIX, name: np.array(values)}, "npz", tmp_path)
    with pytest.raises(ValueError, match=f"{name}.*drop=.*names="):
        DatasetReader(source)
    assert read(source, drop=[name]).next_state.tolist() == [1, 2, 3, 4, 5]


def test_such_columns_may_also_show_one_episode(tmp_path):
    columns = {"obs": SIX, "actions": SIX, "first": flags(0), "masks": ~flags(5), "timestep": SIX, "traj": np.ones(6)}
    assert read(save(columns, "npz", tmp_path)).step_n.tolist() == [1, 2, 3, 4, 5, 6]
    source = save(columns | {"first": flags(0, 3)}, "npz", tmp_path)
    assert read(source, names={"episode_start": "first"}).step_n.tolist() == [1, 2, 3] * 2


def walks(episodes=6, steps=8):
    rng = np.random.default_rng(0)
    states = rng.normal(size=(episodes, 1, 3)) + rng.normal(0, 0.05, (episodes, steps, 3)).cumsum(axis=1)
    return {"observations": states, "actions": rng.random((episodes, steps, 2)), "rewards": states[..., 0].copy()}


@pytest.mark.parametrize("kind", ["npz", "h5"])
@pytest.mark.parametrize("fill", [0, -1, np.nan, "copy"])
@pytest.mark.parametrize("length", [4, 7])
def test_padding_with_no_mask_is_refused(kind, fill, length, tmp_path):
    columns = walks()
    assert len(read(save(columns, kind, tmp_path))) == 6 * 7
    for values in columns.values():
        values[4, length:] = values[4, length - 1] if fill == "copy" else fill
    with pytest.raises(ValueError, match=r"episode 4 .*padded.*names="):
        DatasetReader(save(columns, kind, tmp_path))
    assert len(read(columns | {"run": np.indices((6, 8))[0]}, names={"episode_id": "run"})) == 6 * 7


def test_a_discrete_state_may_end_at_zero_and_stay_there():
    states = np.array([[3, 2, 1, 0, 0], [9, 8, 7, 7, 7]])
    assert len(read({"observations": states, "actions": 0 * states, "rewards": 0 * states})) == 8


@pytest.mark.parametrize("kind", ["npz", "h5", "mapping"])
def test_the_unwritten_rows_of_a_buffer_are_refused(kind, tmp_path):
    columns = d4rl(observations=np.ones((6, 2)), next_observations=np.ones((6, 2)))
    unfilled = {name: np.concatenate([values, np.zeros_like(values)]) for name, values in columns.items()}
    with pytest.raises(ValueError, match="saved before it was full"):
        DatasetReader(save(unfilled, kind, tmp_path))
    assert len(read(unfilled | {"timeouts": flags(11, count=12)})) == 12


@pytest.mark.parametrize("width", [1, 2])
def test_unwritten_rows_are_refused_if_states_are_continuous_and_start_at_zero(width):
    def unfilled(step):
        states = np.arange(6.0)[:, None].repeat(width, axis=1) * step
        columns = d4rl(observations=states, next_observations=states + step)
        return {name: np.concatenate([values, np.zeros_like(values)]) for name, values in columns.items()}

    with pytest.raises(ValueError, match="saved before it was full"):
        DatasetReader(unfilled(0.3))
    assert len(read(unfilled(1))) == 12  # on a grid, an agent may well stay at its start


def test_steps_by_envs_show_in_a_small_feature_beside_a_large_noisy_one():
    columns = walks(4, 50)
    columns["observations"][..., 0] = np.random.default_rng(0).normal(0, 99, (4, 50))
    assert len(read(columns)) == 4 * 49
    with pytest.raises(ValueError, match=r"names=.*env_id"):
        DatasetReader({name: values.swapaxes(0, 1) for name, values in columns.items()})


def test_the_last_actions_of_what_may_be_ogbench_are_counted():
    columns = {"observations": SIX, "actions": SIX + 10, "terminals": flags(2, 5)}
    with pytest.warns(UserWarning, match=r"left out 2 rows of 6.*names=\{'terminated': 'terminals'\}"):
        (rows,) = DatasetReader(columns)
    assert rows.action.tolist() == [10, 11, 13, 14]
    (rows,) = DatasetReader(columns, names={"terminated": "terminals"})
    assert rows.action.tolist() == (SIX + 10).tolist()


def test_steps_by_envs_show_in_their_common_start():
    columns = walks(8, 32) | {"observations": np.random.default_rng(0).normal(size=(8, 32, 3))}
    columns["observations"][:, 0] /= 99
    assert len(read(columns)) == 8 * 31
    with pytest.raises(ValueError, match=r"names=.*env_id"):
        DatasetReader({name: values.swapaxes(0, 1) for name, values in columns.items()})
