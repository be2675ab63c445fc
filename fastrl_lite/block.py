"""The usual pipeline, from env ids to batches, in one call."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from fastrl_lite._arguments import check_choice, check_float, check_int, check_optional_int
from fastrl_lite._holders import Portable
from fastrl_lite.agents.driver import Agent, check_agent, check_device
from fastrl_lite.data.tree import Tree
from fastrl_lite.datapipes.iter import Cycler, InMemoryCacheHolder, IterDataPipe, MapToIterConverter
from fastrl_lite.datapipes.map import Mapper
from fastrl_lite.envs import GymStepper, GymTypeTransform, TypeTransformer
from fastrl_lite.envs.factory import Function, as_functions, resolve
from fastrl_lite.envs.kinds import is_env
from fastrl_lite.envs.spaces import check_state_format
from fastrl_lite.pipes import FirstLastMerger, NSkipper, NStepFlattener, NStepper, StepBatcher
from fastrl_lite.runtime import Stage
from fastrl_lite.runtime.graph import DataPipe
from fastrl_lite.runtime.pipe import ItemKind, Length, State
from fastrl_lite.runtime.sharding import Shard

Functions = Iterable[Function] | None


class GymTransformBlock:
    """Build the usual collection pipeline: call the block on a list of envs to get a pipe of `StepBatch`es.

    The chain is `type_tfms` and the env factory, `GymStepper`, `nskip`, `nstep`, `firstlast`, a limit of `n` rows,
    `item_tfms`, the batcher, `batch_tfms`, and `dp_augmentation_fns`.

    Args:
        agent: A function or module from a batch of one observation to an action or `(action, extras)`, or an
            `AgentHead`. None takes random actions.
        seed: The seed of the envs and of random actions, applied as `seed_mode` says.
        nsteps: The length of n-step windows.
        nskips: Keep every so many steps.
        firstlast: Whether to merge each window into one transition. By default it does when `nsteps > 1`. False gives
            the steps of each window in turn.
        type_tfms: Functions that are applied to each item of the list before an env is made from it.
        item_tfms: Functions that are applied to each step.
        batch_tfms: Functions that are applied to each batch.
        bs: The batch size.
        n: The rows in each pass, over all workers. None is endless.
        synchronized_reset: Make a finished env wait until all have finished.
        include_images: Add `image`, the render of `state`.
        terminate_on_truncation: Also set `terminated` at a time limit. It never changes `discount`.
        dp_augmentation_fns: Functions that take the finished pipe, and return another or None.
        gamma: The discount factor for merged steps.
        accumulate: Merge the rewards of skipped steps into the kept ones. False drops them.
        seed_mode: "distinct" seeds env `i` once, with `env_seed(seed, i)`. "repeat" gives `seed` to every env at every
            reset, so that all episodes are alike.
        memory: A recurrent agent's hidden state at the start of an episode.
        state_keys: The parts of a Dict observation to keep. By default, all.
        random_steps: The number of warm-up steps, over all workers, that take random actions.
        dtype: The type of floating observations, for the agent and the rows alike, such as `torch.float32`.
        device: Where the agent gets its inputs. By default that is a module's own device, and otherwise the CPU.
    """

    def __init__(
        self,
        agent: Agent | None,
        seed: int | None = None,
        nsteps: int = 1,
        nskips: int = 1,
        firstlast: bool | None = None,
        type_tfms: Functions = None,
        item_tfms: Functions = None,
        batch_tfms: Functions = None,
        bs: int = 1,
        n: int | None = None,
        synchronized_reset: bool = False,
        include_images: bool = False,
        terminate_on_truncation: bool = False,
        dp_augmentation_fns: Functions = None,
        *,
        gamma: float = 0.99,
        accumulate: bool = True,
        seed_mode: str = "distinct",
        memory: Tree = None,
        state_keys: Iterable[str] | None = None,
        random_steps: int | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        self.agent = check_agent(agent)
        self.seed = check_optional_int("seed", seed, 0)
        self.nsteps = check_int("nsteps", nsteps)
        self.nskips = check_int("nskips", nskips)
        self.bs = check_int("bs", bs)
        self.n = check_optional_int("n", n, 0)
        self.type_tfms = as_functions("type_tfms", type_tfms)
        self.item_tfms = as_functions("item_tfms", item_tfms)
        self.batch_tfms = as_functions("batch_tfms", batch_tfms)
        self.dp_augmentation_fns = as_functions("dp_augmentation_fns", dp_augmentation_fns)
        self.firstlast, self.accumulate, self.gamma = firstlast, accumulate, check_float("gamma", gamma, 0, 1)
        self.synchronized_reset, self.include_images = synchronized_reset, include_images
        self.terminate_on_truncation = terminate_on_truncation
        self.seed_mode = check_choice("seed_mode", seed_mode, ("repeat", "distinct"))
        self._agent_memory = memory
        self._state_keys = check_state_format(state_keys, dtype).keys
        self._dtype, self._device = dtype, check_device(device, agent)
        self._random_steps = check_optional_int("random_steps", random_steps, 0)

    def __call__(self, source: Any) -> IterDataPipe:
        """Build the pipeline for `source`: an env id, a task, a factory or an env, or a list of those."""
        envs = self._listed(source)
        pipe: IterDataPipe = self._stepper(envs)
        pipe = NStepper(NSkipper(pipe, self.nskips, self.accumulate, self.gamma), self.nsteps)
        merges = self.nsteps > 1 if self.firstlast is None else self.firstlast
        pipe = FirstLastMerger(pipe, self.gamma) if merges else NStepFlattener(pipe)
        if self.n is not None:
            pipe = RowLimit(pipe, self.n, len(envs))
        if self.item_tfms:
            pipe = Transform(pipe, self.item_tfms)
        pipe = StepBatcher(pipe, self.bs)
        if self.batch_tfms:
            pipe = Transform(pipe, self.batch_tfms)
        for augment in self.dp_augmentation_fns:
            pipe = _augmented(pipe, augment)
        return pipe

    def _listed(self, source: Any) -> list[object]:
        if isinstance(source, str | Mapping) or is_env(source) or callable(source):
            envs = [source]
        else:
            envs = list(source if isinstance(source, Iterable) else MapToIterConverter(source))
        if not envs:
            raise ValueError("source is empty: it needs at least one env")
        return list(envs if self.type_tfms else map(resolve, envs))  # so that an unknown id fails now

    def _stepper(self, envs: list[object]) -> GymStepper:
        made = TypeTransformer(Mapper(envs), [*self.type_tfms, GymTypeTransform])  # type: ignore[arg-type]
        return GymStepper(
            Cycler(InMemoryCacheHolder(MapToIterConverter(made))),
            self.agent,
            self.seed,
            self.synchronized_reset,
            self.include_images,
            self.terminate_on_truncation,
            seed_mode=self.seed_mode,
            memory=self._agent_memory,
            state_keys=self._state_keys,
            random_steps=self._random_steps,
            dtype=self._dtype,
            device=self._device,
        )


def _augmented(pipe: IterDataPipe, augment: Function) -> Any:
    result = augment(pipe)
    if isinstance(result, dict):  # a graph, as replace_dp and its like return
        ((result, _),) = result.values()
    if result is None:
        return pipe
    if not isinstance(result, DataPipe):
        raise TypeError(f"each of dp_augmentation_fns must return a pipe or None, not {result!r}")
    return result


class RowLimit(Stage):
    """Ends each pass after this worker's share of `n` steps."""

    def __init__(self, source_datapipe: Iterable[object], n: int, envs: int) -> None:
        super().__init__(source_datapipe)
        self.n, self.envs = n, envs

    def items_per_pass(self) -> int:
        return self.find_shard().share(self.n, self.envs)

    def measure_pass(self, shard: Shard) -> Length:
        rows = shard.share(self.n, self.envs)  # its source has no end
        return Length(rows, rows)

    def item_kind(self) -> ItemKind:
        return self.source_kind()

    def state_dict(self) -> State:
        return {}


class Transform(Stage):
    """Applies functions in turn to each item. A step must stay one step."""

    def __init__(self, source_datapipe: Iterable[object], functions: list[Function]) -> None:
        super().__init__(source_datapipe)
        self._functions = Portable(functions)

    def push(self, item: object) -> list[object]:
        for function in self._functions.value:
            item = function(item)
        return [item]

    def measure_pass(self, shard: Shard) -> Length:
        length = self.source_length(shard)
        return length if self.source_kind() is ItemKind.ROW else Length(length.items)

    def item_kind(self) -> ItemKind:
        return self.source_kind()

    def state_dict(self) -> State:
        return {}
