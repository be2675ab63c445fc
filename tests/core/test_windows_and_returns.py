"""No argument may crash the compiled window, fold or sums. What they give is tested through the pipes."""

import collections
import contextlib

import numpy as np
import pytest

from fastrl_lite import SimpleStep
from fastrl_lite._core import returns, windows
from fastrl_lite._core.steps import new_step

ROW_BYTES, OFFSETS = 48, (0, 8, 16, 24, 40, 41)
NUMBERS = [-(2**63), -2, -1, 0, 1, 2, 3, 7, 47, 48, 2**31 - 1, 2**63 - 1]


class Hostile:
    """Arguments that are mostly sound, so that the loops run, and now and then anything else."""

    def __init__(self):
        self.rng = np.random.default_rng(0)

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def __call__(self, sound):
        if self.rng.random() < 0.9:
            return sound
        if isinstance(sound, np.ndarray) and self.rng.random() < 0.8:
            wild = self.rng.choice(NUMBERS, sound.shape).astype(sound.dtype)
            return self.pick([wild, wild, sound[1:], sound[::2], sound[None], sound.astype(np.int16), sound[:0]])
        return self.pick([None, "text", (), (None, None), (None, b"short"), [], 0.5, np.zeros(()), *NUMBERS])

    def records(self, count):
        numbers = self.rng.integers(0, 2, (count, ROW_BYTES // 8))
        numbers[:, 2] = self.rng.choice(NUMBERS, count) if self.rng.random() < 0.2 else np.arange(count)
        numbers[:, 3] = numbers[:, 2] + 1
        return numbers.view(np.uint8)

    def step(self):
        return self(new_step(self("schema"), self(self.records(3)[self.rng.integers(3)].tobytes())))

    def positions(self, shape, dtype=np.int32):
        return self(self.rng.integers(0, 6, shape).astype(dtype))

    def column(self, dtype):
        return self(self.rng.normal(size=6).astype(dtype))


def run(calls):
    finished = collections.Counter()
    for _ in range(400):
        for position, call in enumerate(calls):
            with contextlib.suppress(ValueError, TypeError, OverflowError, IndexError, AttributeError):
                call()
                finished[position] += 1
    assert all(20 < finished[position] < 400 for position in range(len(calls))), finished


def test_windows_and_folds():
    given = Hostile()

    def fields():
        return windows.StepFields(given(ROW_BYTES), given([given(offset) for offset in OFFSETS]))

    sound_fields = windows.StepFields(ROW_BYTES, OFFSETS)

    def cutter():
        return windows.Cutter(given(3), given.pick([True, False]), True, lambda _: given(sound_fields))

    def fold():
        return windows.Fold(given(ROW_BYTES), given(32), given(36), given([(given(8), True), (given(40), False)]))

    def steps():
        cutting = cutter()
        cutting.schema = "schema"
        cutting.hold_steps(given([given.step()]))
        cutting.find_before(given.step())
        return cutting.push_step(given.step()), cutting.held_steps(), cutting.flush_steps()

    def fold_steps():
        folder = windows.StepFolder(lambda _: fields(), lambda *_: given((given(fold()), "schema")), lambda *_: None)
        return folder.fold(given([given.step() for _ in range(given.pick([0, 1, 1, 3]))]), given(0.5), True)

    def parts():
        return given(given.records(2)), given(given.records(4))

    def rows():
        following, firsts, lengths, held = cutter().cut_rows(given(sound_fields), *parts(), given.pick([True, False]))
        assert len(firsts) + len(held) <= len(following) and len(windows.list_members(following, firsts, lengths)) < 99

    def links():
        return given.positions(6), given.positions(4), given(np.array([1, 2, 3, 6], np.int32))

    run(
        [
            steps,
            rows,
            lambda: fields().read(given(bytes(ROW_BYTES))),
            lambda: fields().keeps_step(given(bytes(ROW_BYTES)), given(2)),
            lambda: fields().keeps_rows(given(given.records(5)), given(2)),
            fold_steps,
            lambda: windows.list_members(*links()),
            lambda: windows.pick_records(*parts(), given(ROW_BYTES), given.positions(3)),
            lambda: fold().linked(*parts(), *links(), given(0.5)),
            lambda: fold().padded(given(given.records(6)), given.positions((4, 3), np.int64), given(0.5)),
        ]
    )


def test_sums():
    given = Hostile()

    def links():
        return given.positions(6), given.positions(6)

    def columns(dtype, count):
        return [given.column(dtype) for _ in range(count)]

    def hold():
        episodes = given({(0, 0): given([given(("schema", given([])))])})
        ids = given(np.zeros(2, np.int64)), given(np.arange(2))
        return returns.hold_records(episodes, *ids, "schema", given([b"", b""]))

    run(
        [
            hold,
            lambda: returns.sum_td_errors(*links(), *columns(np.float32, 4), *columns(np.float64, 2), given(0.5)),
            lambda: returns.sum_returns(*links(), *columns(np.float64, 2), given.positions(6, np.uint8), given(0.5)),
            lambda: returns.scale_rewards(given.positions(6), *columns(np.float64, 2), given(np.ones(3)), 0.5, 1e-8),
        ]
    )


def test_a_step_that_packs_into_no_row_is_refused():
    class NoRow(SimpleStep):
        def to_rows(self):
            return super().to_rows()[:0]

    with pytest.raises(ValueError, match="unpack"):
        NoRow(reward=1.0).to_record()
