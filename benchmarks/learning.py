"""SAC's return against wall-clock time, on our pipeline and on Stable-Baselines3. One of our runs is killed midway.

    python benchmarks/learning.py    # rewrites learning.json and the figure

Both sides have the networks and settings of examples/sac.py. Each run is a process of its own on one thread, and they
take turns. The clock starts with the process, runs on through the kill and the restart, and stops only to evaluate.
"""

import json
import runpy
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import torch
from fastcore.script import call_parse
from run import HERE, machine

sac = SimpleNamespace(**runpy.run_path(str(HERE.parent / "examples" / "sac.py")))
ENV, STEPS, EVALUATE_EVERY, EPISODES, SEEDS = "InvertedDoublePendulum-v5", 24_000, 2_000, 5, (0, 1, 2)
OURS, SB3 = "fastrl_lite", "Stable-Baselines3"
KILLED_SEED = 0


def report(steps: int, act: Callable[[np.ndarray], np.ndarray]) -> None:
    """Print the mean greedy return, by one loop for both sides, with the times at which it began and ended."""
    began, total = time.time(), 0.0
    with gym.make(ENV) as env, torch.no_grad():
        for episode in range(EPISODES):
            (state, _), is_over = env.reset(seed=1000 + episode), False
            while not is_over:
                state, reward, terminated, truncated, _ = env.step(act(state))
                total, is_over = total + float(reward), terminated or truncated
    print(json.dumps({"steps": steps, "return": total / EPISODES, "began": began, "ended": time.time()}), flush=True)


def train_ours(seed: int, directory: Path) -> None:
    """It goes on from whatever `directory` holds: every stored row, and the networks of the last evaluation."""
    from fastrl_lite import NStepSampler, ReplayBuffer, VectorStepper, data_loader

    torch.manual_seed(seed)
    with gym.make(ENV) as env:
        learner = sac.Learner(env)
    buffer = ReplayBuffer(sac.CAPACITY, directory / "rows", sampler=NStepSampler(sac.N_STEP, sac.GAMMA), seed=seed)
    options = {"num_envs": sac.NUM_ENVS, "rollout_len": 1, "random_steps": sac.WARMUP, "dtype": torch.float32}
    steps = VectorStepper(ENV, learner.actor, seed=seed, **options)
    loader = data_loader(steps.sink(buffer).replay(buffer, sac.BATCH_SIZE, sac.SAMPLES_PER_INSERT, sac.WARMUP))
    parts = {name: part for name, part in vars(learner).items() if hasattr(part, "state_dict")} | {"loader": loader}

    checkpoint = directory / "checkpoint.pt"
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        learner.log_temperature.data = saved["log_temperature"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        print(json.dumps({"rows_found": len(buffer), "rows_at_checkpoint": saved["rows"]}), flush=True)

    due = buffer.total_added // EVALUATE_EVERY * EVALUATE_EVERY + EVALUATE_EVERY
    for batch in loader:
        learner.learn(batch)
        if (rows := buffer.total_added) >= due:
            state = {name: part.state_dict() for name, part in parts.items()}
            torch.save(state | {"log_temperature": learner.log_temperature.data, "rows": rows}, directory / "draft")
            (directory / "draft").replace(checkpoint)
            report(rows, lambda state: learner.actor.greedy(torch.from_numpy(state)[None])[0].numpy())
            due += EVALUATE_EVERY
            if due > STEPS:
                break


def train_sb3(seed: int) -> None:
    from stable_baselines3 import SAC
    from stable_baselines3.common.env_util import make_vec_env

    model = SAC(
        "MlpPolicy",
        make_vec_env(ENV, sac.NUM_ENVS, seed),
        learning_rate=sac.LEARNING_RATE,
        buffer_size=sac.CAPACITY,
        learning_starts=sac.WARMUP,
        batch_size=sac.BATCH_SIZE,
        tau=sac.TARGET_RATE,
        gamma=sac.GAMMA,
        gradient_steps=sac.NUM_ENVS * sac.SAMPLES_PER_INSERT // sac.BATCH_SIZE,
        n_steps=sac.N_STEP,
        ent_coef=f"auto_{np.exp(-1)}",
        policy_kwargs={"net_arch": [sac.HIDDEN] * 2, "optimizer_kwargs": {"fused": True}},
        seed=seed,
        device="cpu",
    )
    while model.num_timesteps < STEPS:
        model.learn(EVALUATE_EVERY, reset_num_timesteps=False)
        report(model.num_timesteps, lambda state: model.predict(state, deterministic=True)[0])


def measure(side: str, seed: int) -> dict:
    """One run's curve. The killed run gets SIGKILL half way between its two middle checkpoints."""
    run: dict = {"side": side, "seed": seed, "curve": []}
    curve, is_to_be_killed = run["curve"], (side, seed) == (OURS, KILLED_SEED)
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, __file__, "--side", side, "--seed", str(seed), "--directory", directory]
        start = time.time()  # moved on by each evaluation
        while not curve or curve[-1]["steps"] < STEPS:
            with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
                for line in map(json.loads, child.stdout):
                    if "return" not in line:
                        run |= line
                        continue
                    seconds = round(line["began"] - start, 1)
                    curve.append({"steps": line["steps"], "seconds": seconds, "return": round(line["return"])})
                    start += line["ended"] - line["began"]
                    if is_to_be_killed and "killed_at" not in run and line["steps"] >= STEPS // 2:
                        time.sleep((seconds - curve[-2]["seconds"]) / 2)
                        child.send_signal(signal.SIGKILL)
                        run["killed_at"] = round(time.time() - start, 1)
            if child.returncode and (child.returncode != -signal.SIGKILL or "rows_found" in run or not curve):
                raise RuntimeError(f"{side} with seed {seed} ended with {child.returncode}")
    return run


def chart(runs: list[dict], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for run in runs:
        seconds, returns = ([point[name] for point in run["curve"]] for name in ("seconds", "return"))
        colour, label = "#2a6fb0" if run["side"] == OURS else "#d9822b", run["side"] * (run["seed"] == SEEDS[0])
        axes.plot(seconds, returns, ".-", color=colour, label=label, linewidth=1.2)
        if "killed_at" in run:
            height = np.interp(run["killed_at"], seconds, returns)
            axes.plot(run["killed_at"], height, "kX", markersize=9, zorder=3, label="kill -9, and a restart")
    axes.set(xlabel="wall-clock seconds", ylabel="mean greedy return", xlim=0, ylim=0)
    axes.set_title(f"SAC on {ENV}: {STEPS:,} steps, {len(SEEDS)} seeds each")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110, metadata={"Software": None})


@call_parse
def main(
    side: str = "",  # Do only one run of this side, in this process
    seed: int = 0,  # Of that run
    directory: str = "",  # For its buffer and its checkpoint
):
    """Measure SAC's return against wall-clock time."""
    torch.set_num_threads(1)
    if side:
        return train_ours(seed, Path(directory)) if side == OURS else train_sb3(seed)
    runs = []
    for number in SEEDS:
        for name in (OURS, SB3):
            runs.append(measure(name, number))
            print(runs[-1], flush=True)
    (HERE / "learning.json").write_text(json.dumps(machine() | {"runs": runs}) + "\n")
    chart(runs, HERE.parent / "nbs" / "reference" / "learning.png")
