import itertools

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from toy_envs import assert_same_rows, by_env, collect, count, single_stepper, table, vector_stepper

import fastrl_lite.datapipes as dp
from fastrl_lite import (
    FirstLastMerger,
    GymTransformBlock,
    NSkipper,
    NStepper,
    ReplayBuffer,
    SimpleStep,
    Stage,
    StepBatch,
    StorageError,
    StorageSink,
    VectorStepper,
    data_loader,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*Lambda|.*Local function")


@pytest.fixture(params=[single_stepper, vector_stepper])
def stepper(request):
    return request.param


@pytest.mark.parametrize("terminate_on_truncation", [False, True])
def test_discount_order(stepper, terminate_on_truncation):
    rows = collect(stepper([count(3)], 3, terminate_on_truncation=terminate_on_truncation).nstep(3).firstlast(0.5))
    assert table(rows) == [(0, 2.75, 3, 0.25), (1, 3.5, 3, 0.5), (2, 3, 3, 1)]
    assert table(rows, "terminated", "truncated", "total_reward") == [(terminate_on_truncation, True, 6)] * 3


@pytest.mark.parametrize("end", ["terminated", "both"])
def test_termination(stepper, end):
    rows = stepper([count(3, end)], 3).nstep(3).firstlast(0.5)
    assert table(rows) == [(0, 2.75, 3, 0), (1, 3.5, 3, 0), (2, 3, 3, 0)]


def test_the_end_of_the_source_releases_short_windows(stepper):
    assert table(stepper([count(9)], 2).nstep(3).firstlast(0.5)) == [(0, 2, 2, 0.5), (1, 2, 2, 1)]


@pytest.mark.parametrize("n", [1, 2, 4, 7])
def test_one_row_a_step(stepper, n):
    assert collect(stepper([count(4)], 4).nstep(n).firstlast(0.5)).state.tolist() == [0, 1, 2, 3]


def test_envs_do_not_mix(stepper):
    rows = collect(stepper([count(5, reward=1), count(7, reward=10)], 30).nstep(2).firstlast(0.5))
    assert set(rows[rows.discount == 0.5].reward.tolist()) == {1.5, 15}


def test_two_steppers_that_share_an_env_id_do_not_mix(stepper):
    mixed = stepper([count(4, reward=1)], 8).mux(stepper([count(4, reward=10)], 8))
    assert sorted(collect(mixed.nstep(2).firstlast(0.5)).reward.tolist()) == [1] * 2 + [1.5] * 6 + [10] * 2 + [15] * 6


def test_skipping(stepper):
    assert collect(stepper([count(6, "terminated")], 18).nskip(4, accumulate=False)).step_n.tolist() == [1, 4, 6] * 3
    rows = stepper([count(6, "terminated")], 6).nskip(4, accumulate=True, gamma=0.5)
    assert table(rows) == [(0, 1, 1, 1), (1, 4.5, 4, 0.25), (4, 8, 6, 0)]
    assert table(stepper([count(6)], 3).nskip(4, accumulate=True, gamma=0.5)) == [(0, 1, 1, 1), (1, 3.5, 3, 0.5)]


CASES = {  # the env, the pipes, the same as the block's arguments, and (state, reward, next_state, discount, steps)
    "span": (
        count(4),
        lambda pipe: pipe.nstep(3).firstlast(0.5),
        {"nsteps": 3},
        [(0, 2.75, 3, 0.25, 1, 4), (1, 4.5, 4, 0.25, 2, 5), (2, 5, 4, 0.5, 3, 5), (3, 4, 4, 1, 4, 5)],
    ),
    "skip": (
        count(4, "terminated"),
        lambda pipe: pipe.nskip(2, gamma=0.5),
        {"nskips": 2},
        [(0, 1, 1, 1, 1, 2), (1, 2, 2, 1, 2, 3), (2, 5, 4, 0, 3, 5)],
    ),
    "thinning": (
        count(5),
        lambda pipe: pipe.nskip(2, accumulate=False).nstep(2).firstlast(0.5),
        {"nskips": 2, "accumulate": False, "nsteps": 2},
        [(0, 2, 2, 0.5, 1, 3), (1, 2, 2, 1, 2, 3), (3, 6.5, 5, 0.5, 4, 6), (4, 5, 5, 1, 5, 6)],
    ),
}


@pytest.mark.parametrize("source", [single_stepper, vector_stepper, GymTransformBlock])
@pytest.mark.parametrize("case", CASES)
def test_rows_record_their_span_and_gamma(case, source, make_buffer):
    env, pipes, options, expected = CASES[case]
    length, heard, buffer = env.args[0], [], make_buffer(9)
    if source is GymTransformBlock:
        pipe = GymTransformBlock(None, gamma=0.5, n=len(expected), terminate_on_truncation=False, **options)([env])
    else:
        pipe = pipes(source([env], length))
    pipe.on_episode(heard.append).sink(buffer).run()
    assert table(buffer[:], "state", "reward", "next_state", "discount", "step_n", "next_step_n") == expected
    assert buffer[:].merged_gamma == 0.5
    assert [episode["length"] for episode in heard] == buffer.episodes().length.tolist() == [length]


def test_a_skip_keeps_every_reward_by_default(stepper):
    block = GymTransformBlock(None, nskips=3, nsteps=4, gamma=1, n=4)([count(9, reward=1)])
    for pipe in (stepper([count(9, reward=1)], 9).nskip(3, gamma=1).nstep(4).firstlast(1), block):
        assert collect(pipe).reward.tolist() == [9, 8, 6, 3]


def test_a_second_skip_goes_by_the_last_step_of_each_row(stepper):
    assert table(stepper([count(7)], 7).nskip(2).nskip(3), "step_n", "next_step_n") == [(1, 2), (2, 7), (7, 8)]


def test_the_block_merges_unless_told_not_to():
    def step_n(**options):
        return collect(GymTransformBlock(None, nsteps=2, n=5, **options)([count(9)])).step_n.tolist()

    assert step_n() == [1, 2, 3, 4, 5] and step_n(firstlast=False) == [1, 2, 2, 3, 3]


def test_only_pipes_that_merge_give_rows_a_gamma(stepper):
    def gammas(pipes):
        return {rows.merged_gamma for rows in pipes(stepper([count([1, 4])], 6))}

    assert gammas(lambda pipe: pipe.nstep(3).firstlast(0.5)) == gammas(lambda pipe: pipe.nskip(3, gamma=0.5)) == {0.5}
    assert gammas(lambda pipe: pipe.nskip(2, gamma=0.5).nstep(1).firstlast(0.5).batch_steps(2)) == {0.5}
    assert gammas(lambda pipe: pipe.nskip(1).nstep(1).firstlast(0.5)) == {None}
    assert gammas(lambda pipe: pipe.nskip(3, accumulate=False).nstep(2).flatten_nstep()) == {None}


def test_a_sink_refuses_windows(stepper):
    buffer = ReplayBuffer(99)

    def windows():
        return stepper([count(10)], 10).nstep(4)

    for known in (windows(), windows().header(3), data_loader(windows()), DataLoader(windows(), None)):
        with pytest.raises(ValueError, match=r"firstlast.*flatten_nstep"):
            StorageSink(known, buffer)
    for hidden in (
        windows().map(lambda window: window),
        windows().map(list),
        Stage(DataLoader(windows(), None)),
        windows().batch(2),
        list(windows()),
    ):
        with pytest.raises(ValueError, match=r"firstlast.*flatten_nstep"):
            StorageSink(hidden, buffer).run()
    assert not len(buffer)
    assert windows().flatten_nstep().sink(buffer).run() == 34
    assert stepper([count(10)], 10).nstep(1).sink(buffer).run() == 10 and len(buffer) == 44


def test_info_keys_follow_their_states(stepper):
    rows = collect(stepper([count(5), count(2)], 12, info_keys=["mask"]).nstep(3).firstlast(0.5))
    assert rows.mask.tolist() == rows.state.tolist() and rows.next_mask.tolist() == rows.next_state.tolist()


def random_stream(rng):
    """Steps of a few interleaved envs, with uneven rewards and random ends."""
    envs = [{"step_n": 0, "episode": 1000 * env} for env in range(rng.integers(1, 5))]
    for state in range(rng.integers(1, 90)):
        env = envs[env_id := int(rng.integers(len(envs)))]
        terminated, truncated = (rng.random(2) < 0.1).tolist()
        env["step_n"] += 1
        yield {
            "state": float(state),
            "next_state": state + 0.5,
            "reward": float(np.float32(rng.normal())),
            "total_reward": float(state),
            "discount": float(not terminated),
            "terminated": terminated,
            "truncated": truncated,
            "env_id": env_id,
            "step_n": env["step_n"],
            "next_step_n": env["step_n"] + 1,
            "episode_id": env["episode"],
            "extra": state,
            "next_extra": -state,
        }
        if terminated or truncated or rng.random() < 0.02:  # now and then an episode just stops
            env.update(step_n=0, episode=env["episode"] + 1)


def naive_merge(window, gamma):
    weights = [gamma**k * np.prod([step["discount"] for step in window[:k]]) for k in range(len(window))]
    from_last = ("next_state", "next_step_n", "next_extra", "terminated", "truncated", "total_reward")
    return (
        window[0]
        | {name: window[-1][name] for name in from_last}
        | {"reward": sum(weight * step["reward"] for weight, step in zip(weights, window))}
        | {"discount": weights[-1] * window[-1]["discount"]}
    )


def naive(steps, skip, accumulate, n, merge, gamma):
    rows = []
    for _, episode in itertools.groupby(sorted(steps, key=lambda s: s["episode_id"]), lambda s: s["episode_id"]):
        kept, dropped = [], []
        for step in episode:
            dropped.append(step)
            if step["step_n"] == 1 or step["step_n"] % skip == 0 or step["terminated"] or step["truncated"]:
                kept.append(naive_merge(dropped, gamma) if accumulate else step)
                dropped = []
        kept += [naive_merge(dropped, gamma)] if accumulate and dropped else []
        for start in range(len(kept)):
            window = kept[start : start + 1]
            for row in kept[start + 1 : start + n]:
                window += [row] if row["step_n"] == window[-1]["next_step_n"] else []
            rows += [naive_merge(window, gamma)] if merge else window
    return rows


@pytest.mark.parametrize("seed", range(60))
def test_both_forms_agree_with_a_naive_loop(seed):
    rng = np.random.default_rng(seed)
    steps = list(random_stream(rng))
    skip, n, bs = rng.integers(1, 6, 3).tolist()
    accumulate, merge, gamma = bool(seed % 2), bool(seed % 3), float(rng.choice([0, 0.5, 0.97, 1]))
    whole = StepBatch.stack(steps)
    cuts = [0, *sorted(rng.integers(0, len(steps) + 1, rng.integers(0, 12))), len(steps)]
    results = []
    for source in ([SimpleStep(step) for step in steps], [whole[a:b] for a, b in itertools.pairwise(cuts)]):
        pipe = NSkipper(source, skip, accumulate, gamma).nstep(n)
        batches = list((pipe.firstlast(gamma) if merge else pipe.flatten_nstep()).batch_steps(bs))
        assert {len(batch) for batch in batches[:-1]} <= {bs}
        rows = StepBatch.cat(batches)
        results.append(rows[rows.env_id.argsort(stable=True)])
    assert_same_rows(*results)
    expected = naive(steps, skip, accumulate, n, merge, gamma)
    for name in whole.fields:
        assert results[0][name].dtype == whole[name].dtype
        assert results[0][name].tolist() == pytest.approx([row[name] for row in expected], abs=1e-5), name
    assert_same_rows(whole, StepBatch.stack(steps))


def test_windows_are_tuples_of_steps_in_both_forms():
    expected = [(0, 1), (1, 2), (2,)]
    assert [tuple(int(s.state) for s in window) for window in single_stepper([count(3)], 3).nstep(2)] == expected
    batches = vector_stepper([count(3)], 3).nstep(2)
    assert [tuple(int(s.state) for s in window) for windows in batches for window in windows] == expected


def test_changing_a_row_changes_no_other(stepper):
    def spoil(rows):
        seen = rows.state.clone(), rows.next_state.clone()
        rows.state.add_(1000)
        rows.next_state.add_(1000)
        return torch.stack(seen).view(2, -1)

    def touch(rows):
        return rows.replace(state=rows.state, next_state=rows.next_state)

    for pipe in (stepper([count(5)], 9), stepper([count(5)], 9).map(touch).nstep(3).flatten_nstep()):
        state, next_state = torch.cat(list(pipe.map(spoil)), 1)
        assert state.max() < 1000 and (next_state == state + 1).all()


def test_batcher(stepper):
    assert [len(batch) for batch in stepper([count(3)], 7).batch_steps(3)] == [3, 3, 1]
    assert [len(batch) for batch in stepper([count(3)], 7).batch_steps(3, drop_last=True)] == [3, 3]


@pytest.mark.parametrize("form", ["steps", "batches", "block", "list"])
def test_a_pipeline_goes_on_after_a_break(form):
    def build():
        envs = [count(3), count(5), count(4)]
        if form == "block":
            return GymTransformBlock(None, nsteps=3, firstlast=True, bs=2)(envs)
        source = {"steps": single_stepper, "batches": vector_stepper}.get(form, single_stepper)(envs)
        source = dp.iter.IterableWrapper(list(source.header(99))) if form == "list" else source
        return source.nstep(3).firstlast().batch_steps(2)

    pipe = build()
    broken = [batch for take in (1, 3, 1, 1, 7, 2) for batch in itertools.islice(pipe, take)]
    assert table(broken, "env_id", "state", "reward") == table(build().header(15), "env_id", "state", "reward")


@pytest.mark.parametrize("workers", [0, 2])
def test_a_block_resumes_from_between_its_batches(workers):
    def loader():
        block = GymTransformBlock(None, 0, nskips=2, nsteps=3, bs=8, n=160)
        return data_loader(block([count([5, 2]), count(7), count(3), count(11)]), workers)

    whole, first, second = loader(), loader(), loader()
    batches = list(itertools.islice(first, 7))
    second.load_state_dict(first.state_dict())
    assert_same_rows(collect([*batches, *second]), collect(whole), ignore=("proc_id", "episode_id"))
    for each in (whole, first, second):
        each.close()


def test_an_agent_may_take_a_checkpoint():
    states, calls = [], itertools.count()

    def agent(state):
        if next(calls) == 20:
            states.append(first.state_dict())
        return 0

    block = GymTransformBlock(agent, 0, nsteps=3, bs=32, n=64)
    first, second = (data_loader(block([count(9)])) for _ in range(2))
    whole = table(first)
    second.load_state_dict(states[0])
    assert table(second) == whole


def test_steps_and_batches_finish_each_others_windows():
    rows = collect(single_stepper([count(30)], 30))
    mixed = NStepper([*rows[:4], rows[4:8], *rows[8:20], rows[20:]], 3).firstlast()
    assert table(mixed) == table(NStepper([rows], 3).firstlast())


def test_steps_of_two_dtypes_share_a_window():
    first, second = (step.replace(value=value) for step, value in zip(single_stepper([count(2)], 2), (1, 2.0)))
    assert [(row.reward, row.value) for row in NStepper([first, second], 2).firstlast(0.5)] == [(2, 1), (2, 2)]


def test_no_window_spans_a_row_that_an_exception_took(stepper):
    failures = [True]

    def flaky(rows):
        if (rows.state == 2).any() and failures and failures.pop():
            raise KeyboardInterrupt
        return rows

    pipe = stepper([count(50)]).map(flaky).nstep(3).firstlast(0.5)
    with pytest.raises(KeyboardInterrupt):
        list(pipe)
    rows = collect(pipe.header(6))
    assert rows.state[:2].tolist() == [0, 1]
    assert (rows.discount == 0.5 ** (rows.next_state - rows.state - 1)).all()


def test_a_failed_write_opens_the_next_pass(stepper):
    class Flaky(ReplayBuffer):
        failures = 1

        def add(self, row):
            self.fail_once()
            super().add(row)

        def extend(self, rows):
            self.fail_once()
            super().extend(rows)

        def fail_once(self):
            if self.total_added >= 2 and self.failures:
                self.failures -= 1
                raise StorageError("not now")

    buffer = Flaky(99)
    pipe = stepper([count(9)]).sink(buffer)
    with pytest.raises(StorageError, match="not now"):
        pipe.run()
    list(pipe.header(3))
    assert len(buffer) >= 5 and buffer["state"].tolist() == list(range(len(buffer)))


def test_a_sink_takes_lists_and_collated_steps_and_counts_rows(capsys):
    for shape in (lambda pipe: pipe.batch(2), lambda pipe: pipe.batch(2).collate(), lambda pipe: pipe):
        buffer = ReplayBuffer(9)
        assert StorageSink(shape(single_stepper([count(9)], 5)), buffer).run() == 5
        assert buffer["state"].tolist() == [0, 1, 2, 3, 4]
    assert vector_stepper([count(9)], 5).sink(buffer).run(progress=True) == 5
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize("workers", [0, 1])
def test_collated_steps_are_many_rows_whatever_their_fields(workers):
    steps, buffer = [SimpleStep(mine=torch.full((3,), k)) for k in range(10)], ReplayBuffer(10)
    StorageSink(torch.utils.data.DataLoader(steps, batch_size=5, num_workers=workers), buffer).run()
    assert list(buffer) == steps


def test_the_block_chains_everything():
    block = GymTransformBlock(
        lambda obs: 7,
        nsteps=2,
        nskips=4,
        accumulate=True,
        gamma=0.5,
        firstlast=True,
        bs=2,
        n=3,
        type_tfms=[count],
        item_tfms=[lambda step: step.replace(doubled=step.reward * 2)],
        batch_tfms=[lambda batch: batch.replace(size=[len(batch)] * len(batch))],
        dp_augmentation_fns=[lambda pipe: None, lambda pipe: pipe.map(lambda batch: batch.replace(seen=batch.action))],
    )
    pipe = block([6])
    assert table(pipe, "state", "doubled", "size", "seen") == [(0, 6.5, 2, 7), (1, 11, 2, 7), (4, 16, 1, 7)]
    assert by_env(pipe, "state") == {0: [(100,), (101,), (104,)]}


def steps():
    return VectorStepper("CartPole-v1")


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: steps().nstep(0), "n must be at least 1"),
        (lambda: steps().nstep(1.5), "n must be an integer"),
        (lambda: steps().nskip(0), "n must be"),
        (lambda: steps().batch_steps(0), "bs must be"),
        (lambda: steps().nstep(2).firstlast(1.5), "gamma"),
        (lambda: steps().nstep(2).nskip(2), "after NStepper"),
        (lambda: steps().nstep(2).firstlast().nstep(2), "twice"),
        (lambda: steps().nskip(2, accumulate=True, gamma=0.9).nstep(2).firstlast(0.99), "gamma is 0.99 here but 0.9"),
        (lambda: FirstLastMerger(NStepper(data_loader(steps().nskip(2, True, 0.9)), 2)), "gamma"),
        (lambda: steps().sink("a/path"), "target"),
        (lambda: next(iter(steps().nstep(2).batch_steps(2))), "merge or flatten"),
        (lambda: list(NStepper([SimpleStep(reward=1.0)], 2).firstlast()), "'discount'"),
        (lambda: GymTransformBlock(None, nsteps=0), "nsteps"),
        (lambda: GymTransformBlock(None)([]), "empty"),
        (lambda: GymTransformBlock(None)(["Nope-v0"]), "Nope"),
    ],
)
def test_bad_pipelines_are_refused(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


@pytest.mark.parametrize("form", ["steps", "batches"])
def test_a_window_ends_at_a_gap_and_goes_on_over_merged_steps(form):
    def windows(rows):
        source = list(rows) if form == "steps" else [rows[:3], rows[3:]]
        return table(NStepper(source, 2).firstlast(0.5))

    steps = collect(single_stepper([count(6)], 6))
    assert windows(steps[steps.step_n != 3]) == [
        (0, 2, 2, 0.5),
        (1, 2, 2, 1),
        (3, 6.5, 5, 0.5),
        (4, 8, 6, 0.5),
        (5, 6, 6, 1),
    ]
    merged = collect(single_stepper([count(6)], 6).nskip(4, accumulate=True, gamma=0.5))
    assert windows(merged) == [(0, 3.25, 4, 0.125), (1, 5.5, 6, 0.0625), (4, 8, 6, 0.5)]


@pytest.mark.parametrize("form", [list, lambda rows: [rows]])
def test_episodes_with_neighbouring_ids_and_no_env_id_do_not_cut_each_other(form):
    rows = StepBatch(
        {"episode_id": [0, 1, 2] * 2, "step_n": [1] * 3 + [2] * 3, "reward": [1.0] * 6, "discount": [1.0] * 6}
    )
    assert collect(NStepper(form(rows), 2).firstlast(1)).reward.tolist() == [2, 2, 2, 1, 1, 1]
