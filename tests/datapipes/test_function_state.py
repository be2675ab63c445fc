"""What stands behind the function of a `map`, a `filter` or a `demux` resumes with the pipeline."""

from functools import partial
from itertools import islice

import pytest
import torch
from toy_envs import collect, count, vector_stepper

from fastrl_lite import AgentBase, AgentHead, ReplayBuffer, Stage, StepFieldSelector, data_loader, evaluate


class Total:
    def __init__(self):
        self.total = 0

    def add(self, number):
        self.total = self.total + number
        return self.total

    def is_odd(self, number):
        return self.add(number) % 2 == 1

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


BUILDERS = {
    "method": lambda pipe: pipe.map(Total().add),
    "partial of a method": lambda pipe: pipe.map(partial(Total().add)),
    "argument": lambda pipe: pipe.map(partial(Total.add, Total())),
    "keyword": lambda pipe: pipe.map(partial(lambda number, total: total.add(number), total=Total())),
    "filter": lambda pipe: pipe.filter(Total().is_odd),
    "demux": lambda pipe: pipe.demux(2, Total().is_odd)[1],
}


@pytest.mark.parametrize(("name", "workers"), [*((name, 0) for name in BUILDERS), ("method", 1)])
def test_the_object_of_a_function_resumes(name, workers):
    whole, first, resumed = (data_loader(BUILDERS[name](Stage(range(12))), workers) for _ in range(3))
    given = list(islice(first, 2))
    resumed.load_state_dict(first.state_dict())
    assert given + list(resumed) == list(whole)


def test_in_an_agent_it_resumes_and_is_put_back_after_evaluate():
    def build():
        agent = AgentHead(StepFieldSelector(AgentBase(None)).map(Total().add))
        return agent, data_loader(vector_stepper([count(9)], 4, agent))

    (agent, first), (_, resumed) = build(), build()
    list(first)
    resumed.load_state_dict(first.state_dict())
    evaluate([count(9)], agent, 1)
    assert collect(first).action.tolist() == collect(resumed).action.tolist()


class Trainer(Total):
    def __init__(self):
        super().__init__()
        self.loader = data_loader(Stage(range(5)).map(self.add))

    def state_dict(self):
        return super().state_dict() | {"loader": self.loader.state_dict()}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.loader.load_state_dict(state["loader"])


def test_an_object_that_saves_the_pipeline_is_not_saved_by_it():
    first, resumed = Trainer(), Trainer()
    assert list(islice(first.loader, 3)) == [0, 1, 3]
    resumed.load_state_dict(first.state_dict())
    resumed.total += 100
    assert list(resumed.loader) == [106, 110]


def test_an_object_that_saves_its_agent_is_not_saved_by_it():
    owner = Total()
    agent = AgentHead(StepFieldSelector(AgentBase(None)).map(owner.add))
    owner.state_dict = lambda: {"agent": agent.state_dict()}
    assert len(evaluate([count(3)], agent, 1)) == 1
    assert owner.state_dict() == {"agent": {"states": []}}


@pytest.mark.parametrize("make_part", [lambda: ReplayBuffer(9), lambda: torch.optim.SGD([torch.zeros(1)])])
def test_a_learner_is_the_callers_to_save(make_part):
    learner = Total()
    learner.part = make_part()
    loader = data_loader(Stage(range(3)).map(learner.add))
    loader.load_state_dict(loader.state_dict())
    learner.total = 100
    assert list(loader) == [100, 101, 103]


def test_a_buffer_is_the_callers_to_save():
    buffer = ReplayBuffer(9)
    loader = data_loader(Stage([{"x": 1}] * 3).map(buffer.add))
    state = loader.state_dict()
    list(loader)
    loader.load_state_dict(state)
    assert len(list(loader)) == 3 and len(buffer) == 6
