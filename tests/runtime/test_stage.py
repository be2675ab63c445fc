"""A user's `Stage`."""

import collections
import itertools
import pickle
import re
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from toy_envs import by_env, collect, count, single_stepper, table, vector_stepper
from user_pipes import CarefulDelay, Delay, Lagging

import fastrl_lite
import fastrl_lite.datapipes as dp
from fastrl_lite import AgentBase, AgentHead, NStepper, ReplayBuffer, Stage, StepFieldSelector, data_loader
from fastrl_lite.runtime.sharding import Shard
from fastrl_lite.runtime.torch_internals import end_workers

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

steppers = pytest.mark.parametrize("stepper", [single_stepper, vector_stepper])


def plain_loader(pipe, workers):
    return DataLoader(pipe, batch_size=None, num_workers=workers)


def resumed(build, taken, workers=0, trust=False):
    loader, other = data_loader(build(), workers), data_loader(build(), workers)
    before = list(itertools.islice(loader, taken))
    other.load_state_dict(loader.state_dict(), trust)
    return before, other


@pytest.mark.parametrize("delay", [Delay, CarefulDelay])
def test_it_goes_on_after_a_break_and_starts_a_list_again_after_its_end(delay):
    pipe = delay([0, 1, 2, 3, 4])
    assert [list(itertools.islice(pipe, 2)), list(pipe), list(pipe)] == [[0, 1], [2, 3, 4], [0, 1, 2, 3, 4]]


@pytest.mark.parametrize("delay", [Delay, CarefulDelay])
@pytest.mark.parametrize("taken", range(7))
def test_it_resumes_at_any_item(delay, taken):
    before, rest = resumed(lambda: delay(range(6)), taken)
    assert before + list(rest) == list(range(6))


class Noisy(Stage):
    def __init__(self, source, scale, log):
        super().__init__(source)
        self.strength, self.seen, self.rng = scale, log, np.random.default_rng(0)

    def push(self, item):
        self.seen.append(item)
        return [item + self.strength * self.rng.random()]


def test_its_attributes_are_its_state_and_its_arguments_its_settings():
    log = []
    before, rest = resumed(lambda: Noisy(range(6), 0.5, []), 3)
    state = rest.state_dict()
    assert before + list(rest) == list(Noisy(range(6), 0.5, []))
    loader = data_loader(Noisy(range(6), 0.5, log))
    loader.load_state_dict(state)
    assert len(list(loader)) == 3 and log == list(range(6))  # the list stays the caller's
    data_loader(Noisy(range(6), 0.5, log)).load_state_dict(loader.state_dict())  # and its entries are no setting
    with pytest.raises(ValueError, match=r"scale=0\.5 in Noisy.*scale=2"):
        data_loader(Noisy(range(6), 2, [])).load_state_dict(state)


def test_a_module_that_it_made_resumes_and_one_that_it_was_handed_is_left_alone():
    class Normalizing(Stage):
        def __init__(self, source, model, **options):
            super().__init__(source)
            self.network, self.norm = model, torch.nn.BatchNorm1d(1)

        def push(self, item):
            self.norm(torch.tensor([[0.0], [item]]))
            return [self.norm.running_mean.item()]

    def build(**options):
        return Normalizing(range(5), torch.nn.Linear(1, 1), **{"weights": [1.0]} | options)

    before, rest = resumed(build, 3)
    weight, state = rest.inner_pipeline().network.weight.clone(), rest.state_dict()
    assert before + list(rest) == list(build()) and rest.inner_pipeline().network.weight == weight
    with pytest.raises(ValueError, match=r"weights='\[1.0\]'"):
        data_loader(build(weights=[2.0])).load_state_dict(state)


class Total(Stage):
    def __init__(self, source, start):
        super().__init__(source)
        self.total = start

    def push(self, item):
        self.total = self.total + item  # a new array, no longer the argument
        return [self.total.item()]


class Drawing(Stage):
    def __init__(self, source, rng):
        super().__init__(source)
        self.rng = rng

    def push(self, item):
        return [self.rng.random()]


class BuiltLate(Stage):
    def __init__(self, source):
        super().__init__(source)
        self.norm = None

    def push(self, item):
        if self.norm is None:
            self.norm = torch.nn.BatchNorm1d(1)
        self.norm(torch.tensor([[0.0], [item]]))
        return [self.norm.running_mean.item()]


class Stacking(Stage):
    def __init__(self, source, depth):
        super().__init__(source)
        self.depth = depth
        self.stacks = collections.defaultdict(lambda: collections.deque(maxlen=self.depth))

    def push(self, item):
        self.stacks[item // 4].append(item)
        return [sum(self.stacks[item // 4])]


class Slotted(Stage):
    __slots__ = ("total",)

    def push(self, item):
        self.total = getattr(self, "total", 0) + item
        return [self.total]


class Summing:
    total = 0

    def __call__(self, item):
        self.total += item
        return self.total

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "build",
    [
        lambda: Total(range(8), np.zeros(1)),
        lambda: Drawing(range(8), np.random.default_rng(0)),
        lambda: BuiltLate(range(8)),
        lambda: Stacking(range(8), 2),
        lambda: Slotted(range(8)),
        lambda: Stage(range(8)).map(Summing()),
    ],
    ids=[
        "begun from an argument",
        "handed a generator",
        "built late",
        "defaultdict",
        "slots",
        "a function with a state_dict",
    ],
)
def test_the_usual_ways_to_keep_state_resume(build, workers):
    before, rest = resumed(build, 3, workers, trust=isinstance(build(), BuiltLate))  # a new one holds no module
    assert before + list(rest) == list(build())


def test_an_attribute_that_was_first_set_after_a_checkpoint_goes_at_its_load():
    class Unslotted(Stage):
        push = Slotted.push

    for kind in (Slotted, Unslotted):
        loader = data_loader(kind(range(1, 4)))
        state = loader.state_dict()
        assert list(loader) == [1, 3, 6]
        loader.load_state_dict(state)
        assert list(loader) == [1, 3, 6]


def test_slots_are_pickled():
    pipe = Slotted(range(1, 4))
    next(iter(pipe))
    assert list(pickle.loads(pickle.dumps(pipe))) == [3, 6]


def test_the_factory_of_a_defaultdict_does_not_pull_the_chain_into_the_checkpoint():
    _, rest = resumed(lambda: Stacking(range(8), 2), 3)
    assert b"Stacking" not in rest.state_dict()["workers"][0]


def test_what_a_subclass_of_ours_adds_is_refused_at_a_checkpoint():
    class Counting(NStepper):
        seen = 0

        def push(self, item):
            self.seen += 1
            return super().push(item)

    with pytest.raises(ValueError, match=r"Counting\.seen"):
        resumed(lambda: Counting(single_stepper([count(9)], 5), 2), 1)


def test_a_share_is_taken_of_a_list_of_items_and_not_of_a_dict_by_env():
    assert Shard(2, 1).keep([{"env_id": 0}, {"env_id": 1}]) == [{"env_id": 1}]
    with pytest.raises(TypeError, match=r"shard\.owns"):
        Shard(2, 1).keep({0: ["a"], 1: ["b"]})


def test_an_attribute_that_cannot_resume_is_refused():
    class Locking(Stage):
        def __init__(self, source):
            super().__init__(source)
            self.guard = threading.Lock()

    with pytest.raises(ValueError, match=r"Locking\.guard"):
        resumed(lambda: Locking(range(4)), 2)


@steppers
@pytest.mark.parametrize("loader", [plain_loader, data_loader])
def test_held_rows_come_out_of_one_worker_if_it_says_how(stepper, loader):
    pipe = CarefulDelay(stepper([count(500)] * 3, 9))
    rows = by_env([next(iter(pipe)), *loader(pipe, 2)], "state")
    assert all(states == [(k,) for k in range(len(states))] and len(states) >= 9 for states in rows.values())


@steppers
@pytest.mark.parametrize(("holder", "name"), [(Delay, "Delay"), (Lagging, "Lagging")])
def test_held_rows_are_refused_if_it_does_not(stepper, holder, name):
    pipe = holder(stepper([count(500)] * 2, 9))
    assert len(list(data_loader(pipe, 2))) > 0  # it has held nothing yet
    next(iter(pipe))
    with pytest.raises(ValueError, match=f"holds items.*{name}|{name} holds items"):
        data_loader(pipe, 2)
    plain = DataLoader(Stage(pipe), batch_size=None, num_workers=2, persistent_workers=True)
    with pytest.raises(ValueError, match="holds items"):
        list(plain)
    end_workers(plain)


def test_held_items_that_are_not_rows_are_refused_too():
    pipe = Delay(dp.iter.IterableWrapper(range(9)).sharding_filter())
    next(iter(pipe))
    with pytest.raises(ValueError, match="Delay holds items"):
        data_loader(pipe, 2)
    list(pipe)
    assert sorted(data_loader(pipe, 2)) == list(range(9))


def test_a_list_that_was_begun_in_the_parent_is_divided_from_there():
    pipe = CarefulDelay(dp.iter.IterableWrapper(range(9)).sharding_filter())
    assert list(itertools.islice(pipe, 2)) == [0, 1]
    assert sorted(data_loader(pipe, 2)) == list(range(2, 9))


@pytest.mark.parametrize("answer", [lambda item: item, lambda item: None])
@steppers
def test_returning_no_list_is_an_error(stepper, answer):
    class Careless(Stage):
        def push(self, item):
            return answer(item)

    with pytest.raises(TypeError, match=r"Careless must return a list.*\[item\]"):
        list(Careless(stepper([count(3)], 3)))


def test_forgetting_the_base_constructor_is_an_error():
    class Forgetful(Stage):
        def __init__(self, source):
            self.source = source

    with pytest.raises(TypeError, match=r"super\(\).__init__"):
        list(Forgetful([1]))


def test_an_error_costs_its_item_and_ctrl_c_does_not():
    class Failing(Stage):
        def push(self, item):
            if item in errors:
                raise errors.pop(item)
            return [item]

    errors, seen = {1: ValueError, 3: KeyboardInterrupt}, []
    pipe = Failing(range(5))
    for error in (ValueError, KeyboardInterrupt):
        with pytest.raises(error):
            seen.extend(pipe)
    assert [*seen, *pipe] == [0, 2, 3, 4]


def test_a_limit_of_its_own_is_fresh_at_each_pass_also_under_workers():
    class Three(Stage):
        def items_per_pass(self):
            return 3

    for workers in (0, 1):
        loader = data_loader(Three(single_stepper([count(99)])), workers)
        passes = [list(loader), list(itertools.islice(loader, 1)), list(loader)]
        assert [collect(items).state.tolist() for items in passes] == [[0, 1, 2], [3], [4, 5, 6]]


def test_a_subclass_of_ours_with_its_own_iter_is_not_bypassed():
    class Logged(NStepper):
        def __iter__(self):
            for window in super().__iter__():
                lengths.append(len(window))
                yield window

    lengths = []
    before, rest = resumed(lambda: Logged(single_stepper([count(3)], 3), 3).firstlast(0.5), 1)
    assert table([*before, *rest]) == [(0, 2.75, 3, 0.25), (1, 3.5, 3, 0.5), (2, 3, 3, 1)] and lengths == [3, 2, 1]
    assert list(map(len, Logged(single_stepper([count(3)], 3), 2))) == [2, 2, 1]


def test_it_can_stand_in_an_agent():
    class Calls(Stage):
        calls = 0

        def push(self, observations):
            self.calls += 1
            return [self.calls]

    before, rest = resumed(
        lambda: single_stepper([count(9)], 5, AgentHead(Calls(StepFieldSelector(AgentBase(None))))), 2
    )
    assert collect([*before, *rest]).action.tolist() == [1, 2, 3, 4, 5]


@steppers
def test_it_feeds_a_sink_in_workers(stepper):
    buffer = ReplayBuffer(99, shared=True)
    list(data_loader(Delay(stepper([count(50)] * 2, 7)).sink(buffer), 2))
    assert by_env(buffer[:], "state") == {env: [(k,) for k in range(7)] for env in (0, 1)}


def test_our_own_pipes_use_only_what_the_manual_says_that_stage_offers():
    root = Path(fastrl_lite.__file__).parent
    manual = (root.parent / "nbs" / "concepts" / "passes.ipynb").read_text()
    section = manual.split("## A pipe of your own")[1].split('"## ')[0]
    members = {*dir(Stage), *vars(Stage([]))} - {*dir(dp.iter.IterDataPipe), "source_datapipe", "close", "__len__"}
    used = set()
    for path in [*root.glob("pipes/*.py"), root / "block.py"]:
        text = path.read_text()
        if re.search(r"\bStage\b", text):
            names = set(re.findall(r"(?:(?<!fastrl_lite)\.|def )(\w+)", text))
            used |= members & names
    assert {"push", "item_kind"} < used
    assert [name for name in used if not re.search(rf"\b{name}\b", section)] == []
