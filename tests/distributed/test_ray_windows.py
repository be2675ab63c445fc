import pytest
from toy_envs import collect, count, single_stepper, table, vector_stepper

from fastrl_lite import (
    EpochSampler,
    NStepper,
    NStepSampler,
    RayCollector,
    ReplayBuffer,
    SampleReader,
    SQLExperienceStorage,
    StoreReader,
)

pytestmark = pytest.mark.usefixtures("cluster")


def test_actors_that_scan_get_whole_episodes_and_those_that_compete_are_refused(tmp_path):
    rows = collect(single_stepper([count(4), count(7)], 20))
    buffer = ReplayBuffer(40, tmp_path / "buffer")
    buffer.extend(rows)
    with RayCollector(StoreReader(buffer, 5).nstep(3).firstlast(0.5), 2, resources={"near": 1}) as collector:
        assert sorted(table(collector)) == sorted(table(NStepper([rows], 3).firstlast(0.5)))
    store = SQLExperienceStorage(tmp_path / "rows.db")
    with pytest.raises(ValueError, match="compete"):
        RayCollector(StoreReader(store, 5).nstep(3), 2)
    with pytest.raises(ValueError, match="compete"):
        RayCollector(StoreReader(store, 5), 2).nstep(3)


def test_a_collector_divides_by_episode_for_a_window_behind_it_unless_it_has_started(tmp_path):
    rows = collect(single_stepper([count(6)], 12))
    buffer = ReplayBuffer(12, tmp_path / "buffer")
    buffer.extend(rows)
    with RayCollector(StoreReader(buffer, 4), 2, resources={"near": 1}) as collector:
        assert sorted(table(collector.nstep(3).firstlast(0.5))) == table(NStepper([rows], 3).firstlast(0.5))
    with RayCollector(StoreReader(buffer, 4), 2, resources={"near": 1}) as collector:
        list(collector)
        with pytest.raises(ValueError, match="take turns by row"):
            collector.nstep(3)


def test_on_policy_pipes_run_in_actors_and_after_them():
    def agent(state, memory):
        return 0, {"next_memory": memory + 1}

    steps = vector_stepper([count(3)] * 2, 6, agent, memory=0.0).scale_rewards().returns_to_go()
    heard = []
    with RayCollector(steps, 2, resources={"near": 1}) as collector:
        rollouts = list(collector.on_episode(heard.append).rollouts(5).gae(lambda state, memory: memory))
    assert list(map(len, rollouts)) == [5, 5, 2] and [episode["return"] for episode in heard] == [6] * 4
    assert sorted(table(rollouts, "step_n", "value")) == sorted([(1, 0), (2, 1), (3, 2)] * 4)


def test_actors_divide_an_epoch(tmp_path):
    buffer = ReplayBuffer(20, tmp_path / "buffer", sampler=NStepSampler(2, base=EpochSampler()))
    vector_stepper([count(4)], 20).sink(buffer).run()
    with RayCollector(SampleReader(buffer, 3), 2, resources={"near": 1}) as collector:
        assert sorted(collect(collector).sample_key.tolist()) == list(range(20))


def test_actors_claim_no_batch_before_it_is_asked_for(tmp_path):
    store = SQLExperienceStorage(tmp_path / "rows.db")
    store.write({"x": list(range(100))})
    with RayCollector(StoreReader(store, 25), 1, resources={"near": 1}) as collector:
        taken = [next(iter(collector)), next(iter(collector))]
    assert collect([*taken, store.read(99)]).x.tolist() == list(range(100))
