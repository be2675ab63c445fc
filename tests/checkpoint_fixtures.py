"""The pipelines of the loader fixtures.

Run with a release on `PYTHONPATH`, and `tests` after it, this file writes the fixtures that its format version lacks.
"""

import functools
import itertools
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from toy_envs import Count, count, single_stepper, vector_stepper

import fastrl_lite as fl
import fastrl_lite.datapipes as dp

FIXTURES = Path(__file__).parent / "fixtures"
SCRATCH = tempfile.TemporaryDirectory()
ENVS = [count(4), count([3, 7], "terminated"), count(9)]


class Tagging(dp.iter.IterDataPipe):
    def __init__(self, source):
        self.source, self.count = source, 0

    def __iter__(self):
        for step in self.source:
            self.count += 1
            yield step.replace(tag=self.count)

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def doubled(rows):
    return rows.replace(reward=rows.reward * 2)


def has_rows(rows):
    return len(rows) > 0


def exploring():
    chosen = fl.StepFieldSelector(fl.AgentBase(None), "env_id")
    return fl.AgentHead(fl.EpsilonSelector(chosen, max_steps=20))


def synced(num_envs):
    return gym.vector.SyncVectorEnv([functools.partial(Count, 3 + env) for env in range(num_envs)])


def plain_steps():
    return [step.replace(episode_id=step.episode_n) for step in single_stepper([count(5)], 20, seed=0)]


def block(agent=None, **options):
    return fl.GymTransformBlock(agent, 0, **{"bs": 4, "n": 30, "terminate_on_truncation": True} | options)(ENVS)


def stored_steps():
    store = fl.FileStorage(tempfile.mkstemp(".jsonl", dir=SCRATCH.name)[1])
    for step in plain_steps():
        store.write(step)
    return store


def skipped(stepper, gamma=0.5):
    return stepper(ENVS, 24, seed=0).nskip(3, True, gamma)


# name -> (the pipeline, its workers, the items taken before the state was)
CASES = {
    "list": (lambda: vector_stepper(ENVS, 12, exploring(), seed=0, info_keys=["mask"]), 0, 2),
    "vector": (lambda: fl.VectorStepper(synced, num_envs=3, seed=0, n=31, rollout_len=3), 0, 2),
    "native": (lambda: fl.VectorStepper("CartPole-v1", num_envs=3, seed=0, n=150, rollout_len=5), 0, 3),
    "gym_stepper": (lambda: single_stepper(ENVS, 12, seed=0, info_keys=["mask"]), 0, 14),
    "nstep_steps": (lambda: single_stepper(ENVS, 12, seed=0).nskip(2, True).nstep(3).firstlast().batch_steps(4), 0, 2),
    "nstep_batches": (lambda: vector_stepper(ENVS, 12, seed=0).nstep(3).firstlast(0.5).batch_steps(5), 0, 2),
    "two_workers": (lambda: vector_stepper(ENVS, 20, seed=0).nstep(3).firstlast(0.5).batch_steps(3), 2, 3),
    "torch_pipes": (lambda: Tagging(single_stepper(ENVS, seed=0).map(doubled).filter(has_rows)).header(30), 0, 11),
    "block": (lambda: block(exploring(), nsteps=3, firstlast=True, n=40), 2, 3),
    "plain_source": (lambda: dp.iter.IterableWrapper(plain_steps()).nstep(3).firstlast(), 0, 6),
    "between_passes": (lambda: single_stepper(ENVS, 5, seed=0).nstep(3).firstlast(), 0, 99),
    "concat": (lambda: vector_stepper(ENVS, 3, seed=0).concat(vector_stepper(ENVS, 8, seed=1)), 0, 3),
    "nested_loader": (lambda: fl.NStepper(fl.data_loader(single_stepper(ENVS, 9, seed=0), 2), 2).firstlast(), 0, 7),
    "skip_steps": (lambda: skipped(single_stepper).batch_steps(7), 0, 1),
    "skip_batches": (lambda: skipped(vector_stepper).batch_steps(7), 0, 1),
    "skip_nstep_batches": (lambda: skipped(vector_stepper).nstep(3).firstlast(0.5).batch_steps(5), 0, 2),
    "skip_workers": (lambda: skipped(vector_stepper).nstep(2).firstlast(0.5).batch_steps(3), 2, 3),
    "skip_at_an_end": (lambda: skipped(single_stepper).nstep(3).firstlast(0.5), 0, 2),
    "skip_undiscounted": (lambda: skipped(single_stepper, 1).nstep(3).firstlast(1), 0, 7),
    "skip_after_a_map": (
        lambda: vector_stepper(ENVS, 24, seed=0).map(doubled).nskip(3, True).nstep(3).firstlast(),
        0,
        2,
    ),
    "skip_flushed": (lambda: vector_stepper(ENVS, 14, seed=0).nskip(3, True, 0.5).nstep(3).firstlast(0.5), 0, 7),
    "thin_steps": (lambda: single_stepper(ENVS, 24, seed=0).nskip(2, False).batch_steps(4), 0, 2),
    "thin_batches": (lambda: vector_stepper(ENVS, 24, seed=0).nskip(2, False).batch_steps(4), 0, 2),
    "flattened": (lambda: single_stepper(ENVS, 12, seed=0).nstep(3).flatten_nstep(), 0, 7),
    "windows_in_flight": (lambda: single_stepper(ENVS, 12, seed=0).nstep(3), 0, 5),
    "block_skips": (lambda: block(nsteps=2, nskips=2, firstlast=True, accumulate=True), 0, 2),
    "block_thin": (lambda: block(nskips=2, accumulate=False), 0, 2),
    "block_flat": (lambda: block(nsteps=2, firstlast=False), 0, 2),
    "block_plain": (block, 0, 2),
    "store_reader": (lambda: fl.StoreReader(stored_steps(), 3).nstep(3).firstlast(0.5), 0, 2),
}


def recurrent(state, memory):
    return 0, {"next_memory": memory + state}


def on_policy(steps):
    return steps.on_episode(id).scale_rewards().rollouts(5, count=6).gae(torch.neg).returns_to_go()


def sampled():
    buffer = fl.ReplayBuffer(20, sampler=fl.EpochSampler(), seed=0)
    vector_stepper(ENVS, 9, seed=0).sink(buffer).run()
    view = buffer.view(buffer["episode_id"], sampler=fl.NStepSampler(2, base=fl.EpochSampler()), seed=0)
    return fl.SampleReader(fl.Mixture([buffer, view], [1, 2]), 4, count=9)


def dataset():
    numbers = np.arange(20, dtype=np.float32)
    columns = {"observations": numbers, "actions": -numbers, "rewards": numbers, "terminals": numbers % 5 == 4}
    return fl.DatasetReader(columns, 3, names={"terminated": "terminals"})


def half_episode(stepper):
    return stepper(ENVS, 18, seed=0).on_episode(id).scale_rewards()


# With a gamma of 1, nothing shows how many steps the skip's last rows of a pass took in.
REFUSED = {"skip_unknown": (lambda: vector_stepper(ENVS, 14, seed=0).nskip(3, True, 1).nstep(3).firstlast(1), 0, 7)}


def is_of_env_1(rows):
    return bool((rows.env_id == 1).all())


def steps_of_env_1():
    return fl.VectorStepper(ENVS[:2], n=80, seed=0, rollout_len=7).filter(is_of_env_1).map(list).unbatch()


# Version 1 did not save what `unbatch` held. Worker 0 has finished its pass, and worker 1 is partway through a batch.
HALF_DONE = {"half_done": (steps_of_env_1, 2, 5)}

# Of pipes that came after version 1.
LATER_CASES = {
    "sampled": (sampled, 0, 2),
    "on_policy": (lambda: on_policy(vector_stepper(ENVS, None, recurrent, seed=0, memory=0.0)), 0, 2),
    "on_policy_steps": (lambda: on_policy(single_stepper(ENVS, None, recurrent, seed=0, memory=0.0)), 0, 2),
    "dataset_reader": (lambda: dataset().nstep(3).firstlast(0.5).batch_steps(4), 0, 2),
    "mid_episode": (lambda: half_episode(vector_stepper), 0, 3),
    "mid_episode_steps": (lambda: half_episode(single_stepper), 0, 8),
    "returns": (lambda: vector_stepper(ENVS[::2], 36, seed=0).returns_to_go(0.5), 0, 1),
    "returns_steps": (lambda: single_stepper(ENVS[::2], 36, seed=0).returns_to_go(0.5), 0, 2),
}


def saved_items():
    """A step and a batch, of single steps and of merged ones."""
    single, merged = (next(iter(vector_stepper(ENVS, 4, seed=0).nstep(n).firstlast(0.5))) for n in (1, 2))
    return {"step": single[0], "batch": single, "merged_step": merged[0], "merged_batch": merged}


def fixture_path(name, version):
    return FIXTURES / f"loader_v{version}" / f"{name}.pt"


def write_fixtures():
    cases = CASES | LATER_CASES if hasattr(fl, "SampleReader") else CASES | HALF_DONE
    for name, (build, workers, taken) in (cases | REFUSED).items():
        loader = fl.data_loader(build(), workers)
        list(itertools.islice(loader, taken))
        state = loader.state_dict()
        path = fixture_path(name, state["version"])
        if not path.exists():  # one that is there stands for what users have stored
            path.parent.mkdir(exist_ok=True)
            torch.save(state, path)
        loader.close()
    if not (path := fixture_path("items", state["version"])).exists():
        torch.save(saved_items(), path)


if __name__ == "__main__":
    import checkpoint_fixtures  # under its own name, so that the pickles refer to its classes

    checkpoint_fixtures.write_fixtures()
