import sys

import torch
from fastcore.script import call_parse
from tqdm import tqdm

from soak.run import PLACES, count_wrong, soak, table


@call_parse
def main(
    *places: str,  # Some of the places, such as "plain" (default: all)
    faults: int = 10_000,
    seed: int = 0,
):
    """Soak buffers, stores and env processes in faults, and fail on any row that is torn or lost."""
    torch.set_num_threads(1)
    tqdm.monitor_interval = 0  # its thread would not survive the forks
    with tqdm(total=faults, unit="fault", disable=None) as bar:
        results = soak(faults, seed, places or PLACES, bar.update)
    print(table(results, by=0), table(results, by=1), sep="\n\n")
    if not any(fault == "full disk" for fault, _ in results):
        print("No disk was filled: that needs root, to mount a small one.")
    sys.exit(1 if count_wrong(results) else 0)
