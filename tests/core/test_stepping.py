import contextlib
import random
from types import SimpleNamespace

import numpy as np
import pytest

from fastrl_lite._core.stepping import LEDGER, SCALAR_DTYPES, Encoder, Packer, StepRecorder, put_step, sum_in_episodes

RECORD = np.dtype([("state", "f4", 3), *SCALAR_DTYPES.items(), ("padding", "u1", 6)])
SCALARS = {name: RECORD.fields[name][1] for name in SCALAR_DTYPES}
CALLS, ENVS = 5, 3


def packer_arguments(envs=ENVS):
    return [RECORD.itemsize, SCALARS, [(0, 12)], np.zeros(envs, LEDGER)]


def rollout_arguments(rng):
    states = rng.random((CALLS + 1, ENVS, 3), np.float32)
    return [(states,), 1, rng.random((CALLS, ENVS)), rng.random((3, CALLS + 1, ENVS)) < 0.3, CALLS, False]


@pytest.mark.parametrize("seed", range(5))
def test_a_rollout_packs_as_its_single_steps_do_and_as_a_plain_loop_counts(seed):
    arguments = rollout_arguments(np.random.default_rng(seed))
    (states,), _, rewards, flags, *_ = arguments
    singles, counts, expected, counted = [Packer(*packer_arguments(1)) for _ in range(ENVS)], [0] * ENVS, [], []
    for call, env in zip(*np.nonzero(~flags[2, :CALLS])):
        terminated, truncated, _ = flags[:, call, env]
        values = [states[call, env].tobytes()]
        expected.append(singles[env].pack_step(values, rewards[call, env], terminated, truncated, False))
        counted.append(counts[env] + 1)
        counts[env] = 0 if terminated or truncated else counts[env] + 1
    last_states, last_fillers = states[CALLS].copy(), flags[2, CALLS].copy()

    records = Packer(*packer_arguments()).pack_rollout(*arguments)
    assert records.tobytes() == b"".join(expected)
    rows = records.view(RECORD)[:, 0]
    assert rows["step_n"].tolist() == (rows["next_step_n"] - 1).tolist() == counted
    assert (states[0] == last_states).all() and (flags[2, 0] == last_fillers).all()
    assert not flags[:2, :CALLS].any() and not flags[2, 1:].any()


def test_only_values_of_the_very_form_are_taken_as_they_are():
    encode = Encoder(np.zeros((2, 2), np.float32), lambda value: ["other"]).encode
    value = np.arange(4, dtype=np.float32).reshape(2, 2)
    assert encode(value) == [value.tobytes()]
    for other in (value.T, value.ravel(), value.astype(">f4"), value.astype("f8"), value.tolist(), None):
        assert encode(other) == ["other"]
    assert Encoder(np.int64(0), list).encode(np.int64(-7)) == [np.int64(-7).tobytes()]


def hostile_values():
    read_only = np.zeros((CALLS + 1, ENVS, 3), np.float32)
    read_only.flags.writeable = False
    arrays = [read_only, np.zeros((CALLS + 1, ENVS, 6), "f4")[..., ::2], np.zeros((CALLS + 1, ENVS, 3), object)]
    arrays += [np.zeros(shape, dtype) for shape in [(), 0, 1, (1, 1), (0, ENVS), (CALLS, ENVS)] for dtype in "?fd"]
    arrays += [np.zeros(0, LEDGER), np.zeros(9, LEDGER), np.zeros(6, LEDGER)[::2], np.zeros((2, 2), LEDGER)]
    numbers = [-(2**63), -1, 0, 1, 2, 8, CALLS + 1, 2**31, 2**63 - 1, 2**70, float("nan")]
    others = [None, "x", b"", [], [b""], [None], {}, (), [(-1, 4)], [(2**62, 2**62)], dict.fromkeys(SCALARS, 2**40)]
    return [*arrays, *((array,) for array in arrays), *numbers, *others]


def test_a_step_survives_an_env_that_changes_its_recorder():
    recorder, state = StepRecorder(), np.arange(3, dtype=np.float32)

    def step(action):
        recorder.state_encoder = recorder.action_encoder = recorder.state = None
        return state, 1.0, False, False, {}

    recorder.env, recorder.packer, recorder.state = SimpleNamespace(step=step), Packer(*packer_arguments(1)), []
    recorder.state_encoder, recorder.action_encoder = Encoder(state, list), Encoder(None, list)
    recorder.step_env(0, ())
    assert recorder.state == [state.tobytes()]


@pytest.mark.parametrize("seed", range(3))
def test_no_arguments_crash_it(seed):
    rng, numbers, values = random.Random(seed), np.random.default_rng(seed), hostile_values()

    def spoiled(arguments):
        return [rng.choice(values) if rng.random() < 0.2 else argument for argument in arguments]

    def put_arguments():
        states = np.zeros((CALLS + 1, ENVS, 3), np.float32)
        return [states, states[1:], np.zeros((CALLS, ENVS)), CALLS - 1, 0, states[0, 0], 1]

    def step_env():
        recorder, state = StepRecorder(), np.zeros(3, np.float32)
        env = SimpleNamespace(step=lambda action: spoiled([state, 1.0, False, False, {}]))
        settings = {"env": env, "packer": Packer(*packer_arguments(1)), "state": [], "has_cells": False}
        settings |= {"state_encoder": Encoder(state, lambda value: value), "action_encoder": Encoder(None, list)}
        for name, value in zip(settings, spoiled(settings.values())):
            setattr(recorder, name, value)
        stepped.append(recorder.step_env(*spoiled([0, (), []])))

    stepped = []
    calls = [
        step_env,
        lambda: Packer(*spoiled(packer_arguments())).pack_rollout(*spoiled(rollout_arguments(numbers))),
        lambda: Packer(*spoiled(packer_arguments())).pack_step(*spoiled([[bytes(12)], 1.0, False, True, True])),
        lambda: Encoder(*spoiled([np.zeros(1), list])).encode(rng.choice(values)),
        lambda: put_step(*spoiled(put_arguments())),
        lambda: sum_in_episodes(*spoiled([np.ones(4), np.zeros(4, np.int64)])),
    ]
    for call in calls * 500:
        with contextlib.suppress(TypeError, ValueError, LookupError, OverflowError, BufferError, AttributeError):
            call()
    assert stepped and len(Packer(*packer_arguments()).pack_rollout(*rollout_arguments(numbers)))
