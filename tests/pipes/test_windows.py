"""Windows never join rows that do not follow each other: each case gives right rows or a clear error."""

import itertools
import warnings

import numpy as np
import pytest
import torch
from toy_envs import assert_same_rows, by_env, collect, count, single_stepper, table, vector_stepper

import fastrl_lite.datapipes as dp
from fastrl_lite import (
    FileStorage,
    FirstLastMerger,
    NSkipper,
    NStepper,
    ReplayBuffer,
    SimpleStep,
    SQLExperienceStorage,
    Stage,
    StepBatch,
    StorageError,
    StoreReader,
    VectorStepper,
    data_loader,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*Lambda|.*Local function|.*worker processes")
FORK = {"multiprocessing_context": "fork"}


@pytest.fixture(params=["steps", "batches"])
def feed(request):
    """Rows as a pipe of single steps, or of batches of three."""

    def make(rows):
        items = list(rows) if request.param == "steps" else [rows[at : at + 3] for at in range(0, len(rows), 3)]
        return dp.iter.IterableWrapper(items)

    return make


@pytest.fixture(params=[single_stepper, vector_stepper])
def stepper(request):
    return request.param


def episodes(lengths, steps):
    return collect(single_stepper(list(map(count, lengths)), steps))


def without(rows, *names):
    return StepBatch({name: rows[name] for name in rows.fields if name not in names})


def buffer_of(rows):
    buffer = ReplayBuffer(len(rows))
    buffer.extend(rows)
    return buffer


def merged(source, n=3):
    return NStepper(source, n).firstlast(0.5)


def dropping(pipe, step_n):
    def drop(rows):
        if isinstance(rows, SimpleStep):
            return [] if rows.step_n == step_n else [rows]
        return [rows[rows.step_n != step_n]]

    return pipe.map(drop).unbatch()


def spans(pipe):
    return table(pipe, "state", "next_state")


# Episodes divided among workers


@pytest.mark.parametrize("kind", ["buffer", "file", "scanned table"])
def test_workers_that_scan_get_whole_episodes(kind, tmp_path):
    rows = episodes([6], 6)
    store = buffer_of(rows)
    if kind != "buffer":
        store = FileStorage(tmp_path / "a.jsonl") if kind == "file" else SQLExperienceStorage(tmp_path / "a.db")
        store.write(rows)
    found = table(data_loader(merged(StoreReader(store, 4, consume=kind != "scanned table")), 2, **FORK))
    assert found[0] == (0, 2.75, 3, 0.25) and found == table(merged([rows]))


@pytest.mark.parametrize(
    "dropped", [(), ("episode_id",), ("episode_id", "env_id"), ("episode_id", "env_id", "step_n")], ids=str
)
@pytest.mark.parametrize("place", ["in workers", "after workers", "in a plain loader"])
def test_windows_are_the_same_under_workers(dropped, place):
    rows = without(episodes([4] if "env_id" in dropped else [4, 5, 7], 20), *dropped)
    reader = StoreReader(buffer_of(rows), 7)
    if place == "in workers":
        pipe = data_loader(merged(reader), 2, **FORK)
    elif place == "after workers":
        pipe = merged(data_loader(reader, 2, **FORK))
    else:
        pipe = torch.utils.data.DataLoader(merged(reader), batch_size=None, num_workers=2, **FORK)
    assert sorted(table(pipe)) == sorted(table(merged([rows])))


def test_workers_share_the_episodes_and_with_no_window_the_rows():
    def tagged(pipe):
        return pipe.map(lambda rows: rows.replace(worker=[torch.utils.data.get_worker_info().id] * len(rows)))

    buffer = buffer_of(episodes([4], 16))
    found = collect(data_loader(tagged(merged(StoreReader(buffer, 4))), 2, **FORK))
    assert found.worker.bincount().tolist() == [8, 8] and len(set(table(found, "episode_id", "worker"))) == 4
    for pipe in (StoreReader(buffer, 4), StoreReader(buffer, 4).nstep(1).firstlast()):
        assert [batch.step_n.tolist() for batch in data_loader(tagged(pipe), 2, **FORK)] == [[1, 3], [2, 4]] * 4


def test_divided_episodes_resume_exactly():
    buffer = buffer_of(episodes([4, 5, 7], 20))
    first, second, whole = (data_loader(merged(StoreReader(buffer, 5)), 2, **FORK) for _ in range(3))
    head = list(itertools.islice(first, 3))
    second.load_state_dict(first.state_dict())
    assert table([*head, *second]) == table(whole)


@pytest.mark.parametrize("episode_id", [0, 1])
def test_workers_that_start_in_mid_episode_finish_it(episode_id):
    rows = episodes([12], 12).replace(episode_id=[episode_id] * 12)
    pipe = merged(StoreReader(buffer_of(rows), 4))
    head = next(iter(pipe))
    assert table([head, *data_loader(pipe, 2, **FORK)]) == table(merged([rows]))


def test_readers_that_compete_are_refused_before_a_window(tmp_path):
    store = SQLExperienceStorage(tmp_path / "a.db")
    store.write(rows := episodes([6], 6))
    for build in (
        lambda reader: data_loader(merged(reader), 2),
        lambda reader: data_loader(reader.nskip(2, accumulate=True), 2),
        lambda reader: merged(data_loader(reader, 2)),
        lambda reader: list(torch.utils.data.DataLoader(merged(reader), batch_size=None, num_workers=2, **FORK)),
    ):
        with pytest.raises(ValueError, match=r"compete for the rows of this SQLExperienceStorage.*consume=False"):
            build(StoreReader(store, 4))
    data_loader(StoreReader(store, 4).nskip(2, accumulate=False).nstep(1).firstlast(), 2)
    assert table(data_loader(merged(StoreReader(store, 4)), 1, **FORK)) == table(merged([rows]))


class Pairs(Stage):
    """A user's window: the states of each step and the one before it."""

    def __init__(self, source):
        super().__init__(source)
        self.last = {}

    def needs_whole_episodes(self):
        return True

    def push(self, rows):
        pairs = []
        for episode_id, state in table(rows, "episode_id", "state"):
            pairs += [(self.last[episode_id], state)] if episode_id in self.last else []
            self.last[episode_id] = state
        return pairs


@pytest.mark.parametrize("place", ["in workers", "after workers", "in a plain loader", "after a plain loader"])
def test_a_stage_of_the_users_gets_whole_episodes(place, tmp_path):
    def run(store):
        reader = StoreReader(store, 4)
        loader = data_loader if "plain" not in place else torch.utils.data.DataLoader
        options = {"num_workers": 2, "batch_size": None, **FORK}
        return sorted(Pairs(loader(reader, **options)) if "after" in place else loader(Pairs(reader), **options))

    rows = episodes([4], 12)
    assert list(map(tuple, run(buffer_of(rows)))) == list(Pairs([rows]))
    store = SQLExperienceStorage(tmp_path / "a.db")
    store.write(rows)
    with pytest.raises(ValueError, match="compete"):
        run(store)


@pytest.mark.parametrize("place", ["in workers", "after workers", "each in workers"])
def test_zipped_readers_stay_paired(place):
    rows = episodes([6], 24)
    labels = buffer_of(StepBatch({"label": rows.state}))

    def build():
        first, second = StoreReader(buffer_of(rows), 1), StoreReader(labels, 1)
        if place == "each in workers":
            first, second = (dp.iter.IterableWrapper(data_loader(r, 2, **FORK), False) for r in (first, second))
        joined = first.zip(second).map(lambda pair: pair[0].replace(label=pair[1].label))
        if place == "after workers":
            joined = data_loader(joined, 2, **FORK)
        return data_loader(merged(joined), 2 * (place == "in workers"), **FORK if place == "in workers" else {})

    first, second = build(), build()
    head = list(itertools.islice(first, 3))
    second.load_state_dict(first.state_dict())
    found = collect([*head, *second])
    assert table(found) == table(merged([rows])) and found.label.equal(found.state)


def test_readers_in_turn_lose_no_row_and_those_in_a_row_are_still_shared():
    def readers():
        return [StoreReader(buffer_of(episodes([6], 6).replace(episode_id=[n] * 6, env_id=[n] * 6)), 2) for n in (0, 1)]

    assert len(collect(data_loader(merged(dp.iter.Multiplexer(*readers())), 2, **FORK))) == 12
    pipe = merged(dp.iter.Concater(*readers())).map(lambda rows: torch.utils.data.get_worker_info().id)
    assert set(data_loader(pipe, 2, **FORK)) == {0, 1}


def test_a_reader_zipped_with_a_sharding_filter_is_refused_under_workers():
    labels = dp.iter.IterableWrapper(range(6)).sharding_filter()
    pipe = merged(StoreReader(buffer_of(episodes([6], 6)), 1).zip(labels).map(lambda pair: pair[0]))
    with pytest.raises(ValueError, match="a zip before it"):
        data_loader(pipe, 2)
    assert len(collect(pipe)) == 6


def test_a_loader_whose_workers_take_turns_by_row_is_refused():
    rows = episodes([6], 12)
    loader = data_loader(StoreReader(buffer_of(rows), 4), 2, **FORK)
    list(loader)
    for window in (merged, Pairs):
        with pytest.raises(ValueError, match="have started, and take turns by row"):
            list(window(loader))
    assert len(collect(merged(loader, 1))) == 12
    loader.close()
    for _ in range(2):  # the second time its workers have started, but by episode
        assert sorted(table(merged(loader))) == table(merged([rows]))


def test_a_used_loader_that_keeps_the_order_is_not_refused():
    rows = episodes([6], 6)
    for pipe, workers in (
        (StoreReader(buffer_of(rows), 4), 1),
        (StoreReader(buffer_of(rows), 1), 2),
        (vector_stepper([count(6), count(6)], 6), 2),
    ):
        loader = data_loader(pipe, workers, **FORK)
        list(loader)
        assert {row[1] for row in table(merged(loader))} == {row[1] for row in table(merged([rows]))}


# Gaps


def test_a_filtered_step_ends_a_window(stepper):
    expected = [(0, 2), (1, 2), (3, 6), (4, 6), (5, 6)]

    def source():
        return dropping(stepper([count(6)], 6), 3)

    assert spans(merged(source())) == expected
    assert spans(merged(data_loader(source(), 1, **FORK))) == expected
    assert spans(merged(StoreReader(buffer_of(collect(source())), 2))) == expected


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.filterwarnings("ignore:an episode goes on")
def test_shuffled_steps_are_merged_only_where_they_follow(feed, seed):
    rows = episodes([5, 6], 12)
    found = collect(merged(feed(rows[np.random.default_rng(seed).permutation(24)])))
    assert len(found) == 24
    for state, reward, next_state, _ in table(found):
        rewards = range(int(state) % 100 + 1, int(next_state) % 100 + 1)
        assert reward == sum(paid * 0.5**at for at, paid in enumerate(rewards))


def test_no_window_crosses_the_gaps_of_thinning(stepper):
    def thinned():
        return stepper([count(7)], 7).nskip(2, accumulate=False)

    for source in (thinned(), data_loader(thinned(), 1, **FORK), StoreReader(buffer_of(collect(thinned())), 9)):
        assert spans(merged(source, 2)) == [(0, 2), (1, 2), (3, 4), (5, 7), (6, 7)]


@pytest.mark.parametrize("gamma", [0.5, 1])
@pytest.mark.parametrize(
    ("missing", "expected"),
    [
        (0, [(0, 4), (1, 8), (4, 9), (8, 9)]),
        (2, [(0, 1), (2, 8), (4, 9), (8, 9)]),
        (3, [(0, 2), (1, 2), (3, 8), (4, 9), (8, 9)]),
        (4, [(0, 3), (1, 3), (4, 9), (8, 9)]),
    ],
)
def test_accumulating_hides_no_gap(stepper, gamma, missing, expected):
    def accumulated():
        return dropping(stepper([count(9)], 9), missing).nskip(4, accumulate=True, gamma=gamma)

    assert spans(accumulated().nstep(2).firstlast(gamma)) == expected
    assert spans(StoreReader(buffer_of(collect(accumulated())), 2).nstep(2).firstlast(gamma)) == expected


@pytest.mark.parametrize("change", ["noise", "no next_state"])
def test_a_map_after_accumulating_makes_no_gap(stepper, change):
    def changed(rows):
        if change == "noise":
            return rows.replace(state=rows.state + 0.01)
        return without(collect([rows]), "next_state")

    pipe = stepper([count(9)], 9).nskip(3, accumulate=True, gamma=1).map(changed).nstep(2).firstlast(1)
    assert collect(pipe).reward.tolist() == [6, 20, 39, 24]


def test_a_list_of_steps_is_merged_only_if_it_is_a_window():
    steps = list(episodes([4], 4))
    assert spans(FirstLastMerger([steps], 0.5)) == [(0, 4)]
    with pytest.raises(ValueError, match="step 4 does not follow step 2"):
        list(FirstLastMerger([steps[:2] + steps[3:]], 0.5))
    with pytest.raises(ValueError, match="several episodes"):
        list(FirstLastMerger([list(without(episodes([2], 4), "episode_id", "step_n"))], 0.5))


def test_a_hundred_interleaved_episodes_with_no_env_id(feed):
    ones = np.ones(400, np.float32)
    rows = {"episode_id": np.arange(400) % 100, "step_n": np.arange(400) // 100 + 1, "reward": ones, "discount": ones}
    found = collect(NStepper(feed(StepBatch(rows)), 3).firstlast(1))
    assert set(table(found, "step_n", "reward")) == {(1, 3), (2, 3), (3, 2), (4, 1)} and len(found) == 400


@pytest.mark.parametrize("dropped", [(), ("step_n",)], ids=str)
def test_interleaved_episodes_of_one_env_id_warn_once(feed, dropped):
    ones = np.ones(30, np.float32)
    rows = {"episode_id": np.arange(30) % 10, "step_n": np.arange(30) // 10 + 1, "reward": ones, "discount": ones}
    rows = without(StepBatch(rows | {"env_id": [0] * 30}), *dropped)
    with pytest.warns(UserWarning, match="different env_ids") as caught:
        list(merged(feed(rows)))
    assert len(caught) == 1
    with warnings.catch_warnings(action="error"):
        in_order = rows[rows.episode_id.argsort(stable=True)]
        assert collect(merged(feed(in_order))).episode_id.equal(in_order.episode_id)


# Rows that were merged already


@pytest.mark.parametrize("gamma", [0.99, 1])
@pytest.mark.parametrize("env", ["CartPole-v1", "Blackjack-v1"])
def test_stored_windows_are_not_merged_again(feed, gamma, env):
    agent = None if env == "CartPole-v1" else lambda state: torch.ones(1, dtype=torch.int64)  # draws until it is bust
    steps = collect(VectorStepper([env], agent, seed=0, n=200))
    steps = steps.replace(reward=torch.ones(200), total_reward=steps.step_n.float())
    stored = collect(NStepper([steps], 2).firstlast(gamma))
    with pytest.raises(ValueError, match="merged already"):
        list(NStepper(feed(stored), 3).firstlast(gamma))
    with pytest.raises(ValueError, match="merged already"):
        list(NSkipper(feed(stored), 4, gamma=gamma))
    with pytest.raises(ValueError, match="merged already"):
        list(feed(stored).map(lambda rows: rows).nstep(3).flatten_nstep())


def test_a_sparse_reward_is_not_counted_twice(feed):
    paid = torch.tensor([0.0, 0, 0, 1, 0, 0])
    stored = collect(NStepper([episodes([6], 6).replace(reward=paid, total_reward=paid.cumsum(0))], 2).firstlast(1))
    with pytest.raises(ValueError, match="merged already"):
        list(NStepper(feed(stored), 2).firstlast(1))


def test_no_row_is_merged_twice_before_the_error():
    buffer = ReplayBuffer(50)
    VectorStepper("CartPole-v1", seed=0, n=50).nstep(3).firstlast().sink(buffer).run()
    with pytest.raises(ValueError, match="merged already"):
        next(iter(StoreReader(buffer, 8).nstep(3).firstlast()))
    assert collect(StoreReader(buffer, 8).nstep(1).firstlast()).reward.equal(buffer["reward"])


def test_rows_that_only_look_merged_are_merged(feed):
    steps = episodes([6], 6)
    discounted = steps.replace(discount=steps.discount / 2)
    assert table(merged(feed(discounted), 2))[0] == (0, 1.5, 2, 0.125)
    augmented = steps.replace(state=steps.state + 0.25, reward=steps.reward * 2)
    assert table(merged(feed(augmented), 2))[0] == (0.25, 4, 2, 0.5)
    every_third = collect(merged([steps]))[::3]
    assert table(merged(feed(every_third), 2))[0] == table(merged([steps], 6))[0]


def test_rows_of_another_gamma_are_not_merged(feed):
    skipped = collect(NSkipper([episodes([9], 9)], 3, gamma=1))
    for pipe in (merged(feed(skipped)), merged(feed(skipped), 1), feed(skipped).firstlast(0.5), feed(skipped).nskip(6)):
        with pytest.raises(ValueError, match="merged with gamma 1"):
            list(pipe)
    assert collect(feed(skipped).nstep(4).firstlast(1)).reward[0] == 45


# Rows with no next_step_n


def test_they_count_as_single_steps_and_get_the_field_when_merged(feed):
    steps = episodes([6], 6)
    assert_same_rows(collect(merged(feed(steps.drop("next_step_n")))), collect(merged([steps])))


def test_they_may_meet_rows_that_have_it(feed):
    steps = episodes([6], 6)
    pipe = merged(feed(steps[:3].drop("next_step_n")).concat(feed(steps[3:])))
    assert table(pipe, "reward", "next_step_n") == table(merged([steps]), "reward", "next_step_n")


def test_they_are_refused_if_they_may_be_merged(feed):
    steps = episodes([6], 6)
    undiscounted = collect(NStepper([steps], 2).firstlast(1)).drop("next_step_n")
    discounted = StepBatch(dict(collect(merged([steps])).drop("next_step_n")))
    for pipe in (feed(undiscounted).nstep(2).firstlast(1), merged(feed(discounted)), feed(discounted).nskip(2)):
        with pytest.raises(ValueError, match="next_step_n"):
            list(pipe)
    assert table(feed(discounted).nstep(1).firstlast()) == table(discounted)


def test_with_no_episode_id_a_step_n_that_starts_again_begins_an_episode(feed):
    rows = StepBatch({"step_n": [1, 1, 2, 1], "reward": [1.0] * 4, "discount": [1.0] * 4})
    assert collect(merged(feed(rows))).reward.tolist() == [1, 1.5, 1, 1]


# Other libraries' names


def foreign(**columns):
    return StepBatch({"obs": [0.0, 1, 100, 101], "reward": [1.0] * 4, "discount": [1.0] * 4} | columns)


@pytest.mark.parametrize("name", ["new_obs", "obs_next", "obs2", "next"])
def test_a_next_state_under_another_name_is_refused(feed, name):
    rows = foreign(**{name: [1.0, 2, 101, 102]}, episode_id=[0, 0, 1, 1])
    with pytest.raises(ValueError, match=f"'next_state' in place of '{name}'"):
        list(merged(feed(rows)))
    assert len(collect(merged(feed(rows), 1))) == 4
    assert collect(merged(feed(rows.replace(next_obs=rows[name])))).next_obs.tolist() == [2, 2, 102, 102]


@pytest.mark.parametrize(
    ("name", "ours"),
    [("timeouts", "truncated"), ("terminals", "terminated"), ("done", "terminated"), ("eps_id", "episode_id")],
)
def test_episodes_under_other_names_are_refused(feed, name, ours):
    rows = foreign(**{name: [0, 0, 1, 1] if name == "eps_id" else [0, 1, 0, 1]})
    for pipe in (merged(feed(rows)), NStepper(feed(rows), 2).flatten_nstep()):
        with pytest.raises(ValueError, match=f"'{ours}'.* in place of '{name}'"):
            list(pipe)
    assert collect(merged(feed(rows.replace(**{ours: rows[name]})))).reward.tolist() == [1.5, 1, 1.5, 1]


@pytest.mark.parametrize(
    "marks",
    [
        {"eps_id": [0, 1, 0, 1], "step_n": [1, 1, 2, 2]},
        {"eps_id": [0, 1, 0, 1], "terminated": [False] * 4, "truncated": [False, False, True, True]},
        {"episode_index": [0, 0, 1, 1], "env_id": [0] * 4, "terminated": [False] * 4},
        {"episode_n": [0, 0, 1, 1], "env_id": [0] * 4},
    ],
    ids=lambda marks: " ".join(marks),
)
def test_no_window_joins_two_ids_of_another_name(feed, marks):
    with pytest.raises(ValueError, match=f"'episode_id' in place of '{next(iter(marks))}'"):
        list(NStepper(feed(foreign(**marks)), 2))


@pytest.mark.parametrize("marks", [{"step_n": [1, 1, 2, 2]}, {"truncated": [False, False, True, True]}], ids=str)
def test_an_id_of_another_name_is_no_error_where_windows_are_right(feed, marks):
    rows = foreign(eps_id=[5, 6, 5, 6], env_id=[0, 1, 0, 1], **marks)
    assert sorted(collect(merged(feed(rows))).reward.tolist()) == [1, 1, 1.5, 1.5]
    assert collect(merged(feed(without(rows, "env_id")[[0, 2, 1, 3]]))).reward.tolist() == [1.5, 1, 1.5, 1]


def test_only_a_twin_of_the_observation_stands_for_a_next_state(feed):
    rows = foreign(new_obs=[1.0, 2, 101, 102], next_action_mask=[1] * 4, episode_id=[0, 0, 1, 1])
    with pytest.raises(ValueError, match="'next_state' in place of 'new_obs'"):
        list(merged(feed(rows)))
    assert len(collect(merged(feed(without(rows, "obs").replace(pixels=rows.obs, next_pixels=rows.new_obs))))) == 4


@pytest.mark.parametrize("n", [1, 3])
def test_every_missing_field_is_listed_at_once(feed, n):
    rows = StepBatch({"obs": [0.0, 1], "new_obs": [1.0, 2], "rewards": [1.0, 1], "timeouts": [False, True]})
    with pytest.raises(ValueError, match=r"'reward'; 'discount'; 'next_state'.*'truncated'.*'episode_id'"):
        list(merged(feed(rows), n))


def test_rows_with_no_marks_at_all_are_one_episode(feed):
    assert collect(merged(feed(foreign()))).reward.tolist() == [1.75, 1.75, 1.5, 1]


# Two gammas


def filling(buffer, gamma, n=3):
    return vector_stepper([count(4), count(5)], 4).nstep(n).firstlast(gamma).sink(buffer)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_second_gamma_in_one_buffer_is_refused(workers, tmp_path):
    buffer = ReplayBuffer(99, tmp_path / "buffer")
    list(data_loader(filling(buffer, 0.9), workers))
    assert filling(buffer, 0.7, n=1).run() == 8
    with pytest.raises((ValueError, StorageError), match="gamma"):
        list(data_loader(filling(buffer, 0.8), workers))
    assert len(buffer) == 16


def test_a_copy_of_merged_rows_keeps_their_gamma():
    source, copy = ReplayBuffer(9), ReplayBuffer(99)
    filling(source, 0.99).run()
    StoreReader(source, 4).sink(copy).run()
    with pytest.raises((ValueError, StorageError), match="gamma"):
        filling(copy, 0.5).run()


@pytest.mark.parametrize("dtypes", [("int64", "bool"), ("int32", "uint8"), ("float64", "float32")])
def test_ids_and_flags_of_any_dtype_cut_the_same_windows(dtypes):
    counters, flags = (getattr(torch, name) for name in dtypes)
    rows = collect(vector_stepper([count(2, "terminated"), count(4)], 4))
    rows = rows.replace(episode_id=rows.env_id * 10 + rows.episode_n)
    changed = {name: rows[name].to(counters) for name in ("env_id", "step_n", "episode_id")}
    changed |= {name: rows[name].to(flags) for name in ("terminated", "truncated")}
    merged = Stage([rows.replace(**changed)]).nstep(3).firstlast(0.5)
    assert by_env(merged, "state", "reward") == {
        0: [(0, 2), (1, 2), (100, 2), (101, 2)],
        1: [(0, 2.75), (1, 4.5), (2, 5), (3, 4)],
    }
