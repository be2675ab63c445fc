"""Action chunks from rows with a 96x96 picture, an action and the next picture, in a directory."""

from collections.abc import Iterator

import numpy as np
from harness import OURS, Result, memmap, race, repeating

from fastrl_lite import ChunkSampler

ROWS, EPISODE, BATCH = 10_000, 200, 64
OBSERVED, ACTED = np.array([-1, 0]), np.arange(16)
NUMPY = "NumPy's fancy indexing"


def pictures() -> Iterator[Result]:
    rng = np.random.default_rng(0)
    pixels = rng.integers(0, 256, (ROWS + 1, 3, 96, 96), np.uint8)
    actions = rng.random((ROWS, 2), np.float32)
    episode_id, step = np.divmod(np.arange(ROWS), EPISODE)

    def index_arrays() -> object:
        anchors = rng.integers(0, ROWS, (BATCH, 1))
        first = anchors - step[anchors]
        last = first + EPISODE - 1
        return pixels[(anchors + OBSERVED).clip(first, last)], actions[(anchors + ACTED).clip(first, last)]

    with memmap(ROWS, sampler=ChunkSampler({"state": OBSERVED, "action": ACTED})) as buffer:
        columns = {"state": pixels[:-1], "action": actions, "next_state": pixels[1:]}
        columns |= {"episode_id": episode_id, "step_n": step + 1}
        for start in range(0, ROWS, EPISODE):
            buffer.extend({name: column[start : start + EPISODE] for name, column in columns.items()})

        def sample() -> object:
            batch = buffer.sample(BATCH, fields=["state", "action"])
            return batch.state, batch.action

        rivals = {OURS: repeating(sample, 200), NUMPY: repeating(index_arrays, 200)}
        yield from race("64 chunks of two 96x96 pictures and 16 actions", "samples/s", rivals, {NUMPY: 0.9})
