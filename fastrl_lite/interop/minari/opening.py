"""Opening a Minari dataset without running what its metadata names.

For a dataset with no spaces, Minari makes its env, and so imports whichever module the file asks for.
"""

from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gymnasium as gym
from gymnasium import spaces

from fastrl_lite._optional import require
from fastrl_lite.data.schema import Leaf
from fastrl_lite.data.tree import flatten, unflatten
from fastrl_lite.errors import StorageError
from fastrl_lite.interop.minari.episodes import read_episodes
from fastrl_lite.interop.minari.spaces import EnvSpaces, is_as_registered, nested_space, widest_box

if TYPE_CHECKING:
    from minari import MinariDataset

_BEFORE_JPEG = ("0.4.", "0.5.0", "0.5.1", "0.5.2")  # 0.5.3 wrote JPEG, and 0.5.4 began to say whether it does


def open_dataset(data: Path, location: str) -> "MinariDataset":
    minari = require("minari", "minari")
    metadata = minari.dataset.minari_storage.MinariStorage.read_raw_metadata(data)
    stated = [metadata.get(key) for key in ("observation_space", "action_space")]
    observation, action = (None if text is None else minari.serialization.deserialize_space(text) for text in stated)
    if observation is None or action is None:
        stand_in = spaces.Discrete(1)
        found = _find_spaces(_dataset_with(data, metadata, stand_in, stand_in), location)
        observation = found.observation if observation is None else observation
        action = found.action if action is None else action
    return _dataset_with(data, metadata, observation, action)


def _dataset_with(
    data: Path, metadata: Mapping[str, Any], observation: spaces.Space, action: spaces.Space
) -> "MinariDataset":
    # The only way to hand Minari the spaces of a dataset that exists.
    storage_class = require("minari.dataset._storages", "minari").get_minari_storage(metadata["data_format"])
    is_jpeg = metadata.get("jpeg_encoding", not metadata["minari_version"].startswith(_BEFORE_JPEG))
    storage = storage_class(data, observation, action, jpeg_encoding=bool(is_jpeg))
    return require("minari", "minari").MinariDataset(storage)


def _find_spaces(dataset: "MinariDataset", location: str) -> EnvSpaces:
    """Those of an env that is registered here, or else ones that hold the arrays of the first episode."""
    spec = dataset.env_spec
    if spec is not None and is_as_registered(spec) and spec.entry_point == gym.registry[spec.id].entry_point:
        with closing(gym.make(gym.spec(spec.id))) as env:
            return EnvSpaces(env.observation_space, env.action_space)
    if dataset.storage.FORMAT == "hdf5":  # Arrow keeps no shapes
        for episode in read_episodes(dataset):
            return EnvSpaces(_space_holding(episode.observations), _space_holding(episode.actions))
    raise StorageError(
        f"{location} does not say its spaces, and its env is not registered as it describes: "
        "add observation_space and action_space to its metadata.json"
    )


def _space_holding(arrays: object) -> spaces.Space:
    leaves = [Leaf(path, array.dtype.name, array.shape[1:]) for path, array in flatten(arrays)]
    return nested_space(unflatten((leaf.path, widest_box(leaf)) for leaf in leaves))
