"""The layouts of other libraries' files. A further one is a short file, and an entry in `LAYOUTS`."""

from fastrl_lite.datasets.layouts.d3rlpy import D3RLPY_1, D3RLPY_2
from fastrl_lite.datasets.layouts.diffusion_policy import DIFFUSION_POLICY
from fastrl_lite.datasets.layouts.dreamer import DREAMER, RLDS
from fastrl_lite.datasets.layouts.flat import (
    ALOHA,
    BY_NAMES,
    D4RL,
    EPISODE_A_FILE,
    EPISODE_LENGTHS,
    OURS,
    RLLIB,
    STABLE_BASELINES,
)
from fastrl_lite.datasets.layouts.grids import GRIDS
from fastrl_lite.datasets.layouts.groups import LIBERO, MANISKILL, ROBOMIMIC
from fastrl_lite.datasets.layouts.imitation import IMITATION, IMITATION_ARROW
from fastrl_lite.datasets.layouts.lerobot import LEROBOT
from fastrl_lite.datasets.layouts.ogbench import OGBENCH, OGBENCH_TRANSITIONS, UNSET_TERMINALS

# The first that fits is taken, so those known by their structure come before those known by their names.
LAYOUTS = (
    LIBERO,
    ROBOMIMIC,
    MANISKILL,
    D3RLPY_2,
    DIFFUSION_POLICY,
    IMITATION_ARROW,
    IMITATION,
    LEROBOT,
    RLLIB,
    DREAMER,
    RLDS,
    GRIDS,
    D3RLPY_1,
    OGBENCH_TRANSITIONS,
    OGBENCH,
    UNSET_TERMINALS,
    EPISODE_LENGTHS,
    ALOHA,
    EPISODE_A_FILE,
    D4RL,
    STABLE_BASELINES,
    OURS,
    BY_NAMES,
)
