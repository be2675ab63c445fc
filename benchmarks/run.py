"""Run the benchmarks, each in a fresh process on one thread. A whole run rewrites results.json and the chart."""

import importlib
import importlib.metadata
import json
import os
import platform
import subprocess
import sys
from pathlib import Path

from fastcore.script import call_parse

HERE = Path(__file__).resolve().parent
TOPICS = {
    "Collecting": [
        "adding.rows",
        *(f"collecting.{name}" for name in ("native", "listed", "scaling")),
        "acting.in_the_loop",
        "games.collecting",
        "games.taking_turns",
        "first_run.first_collection",
    ],
    "Sampling": [
        *(f"sampling.{name}" for name in ("uniform", "prioritized", "sequences", "scaling")),
        *(f"replaying.{name}" for name in ("n_step", "hindsight", "long_episode", "runs", "indexing")),
        "chunks.pictures",
    ],
    "On-policy learning, and Stable-Baselines3's learners": [
        *(f"on_policy.{name}" for name in ("advantages", "returns", "recurrent", "training")),
        *(f"learners.{name}" for name in ("add_and_sample", "breakout")),
    ],
    "Processes and threads": [
        *(f"env_processes.{name}" for name in ("cartpoles", "slow_envs")),
        "collecting.workers",
        "ray_actors.actors",
        "sharing.writer",
        "prefetching.beside_a_learner",
    ],
    "Frames and tokens": [
        *(f"atari.{name}" for name in ("collecting", "storing")),
        *(f"tokens.{name}" for name in ("space", "drawing", "sqlite")),
    ],
    "Stores and datasets": [
        *(f"stores.{name}" for name in ("redis", "sqlite", "queues")),
        *(f"offline_data.{name}" for name in ("hdf5", "parquet", "scaling", "demonstrations", "lerobot")),
    ],
}
LIBRARIES = "torch gymnasium cython stable-baselines3 cpprb torchrl tensordict ptan ale-py ray"


def measure(name: str) -> list[dict]:
    launcher = [str(HERE.parent / "tools" / "offline")] if name.startswith("ray") else []
    if launcher and (check := subprocess.run([*launcher, "--check"], capture_output=True, text=True)).returncode:
        if os.environ.get("CI"):
            sys.exit(check.stderr)
        print(f"skipped {name}: {check.stderr.strip()}")
        return []
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": f"{HERE}:{HERE.parent}:{HERE.parent / 'tests'}"}
    command = [*launcher, sys.executable, __file__, "--child", name]
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    return json.loads(next(line for line in reversed(output.splitlines()) if line.startswith("[{")))


def machine() -> dict[str, str]:
    cpus = Path("/proc/cpuinfo").read_text().split("model name")[1:] if sys.platform == "linux" else []
    cpu = cpus[0].splitlines()[0].strip(": \t") if cpus else platform.machine()
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in LIBRARIES.split())
    return {
        "machine": f"{os.cpu_count()} cores of {cpu}, {platform.system()}",
        "versions": f"Python {platform.python_version()}, {versions}",
    }


@call_parse
def main(
    *only: str,  # Parts of names, such as "sampling" (default: all)
    child: bool = False,  # Measure one benchmark in this process
):
    """Measure fastrl_lite against its peers."""
    if child:
        module, function = only[0].split(".")
        return print(json.dumps(list(getattr(importlib.import_module(module), function)())))
    import report

    results = []
    for topic, names in TOPICS.items():
        for name in [name for name in names if not only or any(part in name for part in only)]:
            for row in measure(name):
                results.append({"topic": topic} | row)
                print(" | ".join(report.cells(row).values()), flush=True)
    if not only:
        (HERE / "results.json").write_text(json.dumps(machine() | {"results": results}, indent=1) + "\n")
        report.chart(results, HERE.parent / "nbs" / "reference" / "benchmarks.png")
