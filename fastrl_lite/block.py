"""The usual pipeline, from env ids to batches, in one call."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from fastrl_lite._arguments import check_choice, check_float, check_int, check_optional_int
from fastrl_lite.agents.driver import check_agent
from fastrl_lite.datapipes.iter import Cycler, InMemoryCacheHolder, IterDataPipe, MapToIterConverter
from fastrl_lite.datapipes.map import Mapper
from fastrl_lite.datapipes.pipe import Pipe, Portable
from fastrl_lite.datapipes.sharding import shard_of
from fastrl_lite.envs import GymStepper, GymTypeTransform, TypeTransformer
from fastrl_lite.envs.factory import LIVE, as_functions, resolve
from fastrl_lite.pipes import FirstLastMerger, NSkipper, NStepFlattener, NStepper, StepBatcher

Functions = Iterable[Callable[..., Any]] | None


class GymTransformBlock:
    """Called on a list of envs, it builds the chain that ends in `StepBatch`es of `bs` rows.

    The chain is `type_tfms` and the env factory, `GymStepper`, skip, n-step, first-last (or flatten), a limit of
    `n` rows over all workers, `item_tfms`, the batcher, `batch_tfms`, and then each of `dp_augmentation_fns`,
    which is given the pipe and returns a pipe or `None`.
    """

    def __init__(
        self,
        agent: Any,
        seed: int | None = None,
        nsteps: int = 1,
        nskips: int = 1,
        firstlast: bool = False,
        type_tfms: Functions = None,
        item_tfms: Functions = None,
        batch_tfms: Functions = None,
        bs: int = 1,
        n: int | None = None,
        synchronized_reset: bool = False,
        include_images: bool = False,
        terminate_on_truncation: bool = True,
        dp_augmentation_fns: Functions = None,
        *,
        gamma: float = 0.99,
        accumulate: bool = False,
        seed_mode: str = "distinct",
    ) -> None:
        self.agent = check_agent(agent)
        self.seed = check_optional_int("seed", seed, 0)
        self.nsteps, self.nskips, self.bs = (
            check_int("nsteps", nsteps),
            check_int("nskips", nskips),
            check_int("bs", bs),
        )
        self.n = check_optional_int("n", n, 0)
        self.type_tfms = as_functions("type_tfms", type_tfms)
        self.item_tfms = as_functions("item_tfms", item_tfms)
        self.batch_tfms = as_functions("batch_tfms", batch_tfms)
        self.dp_augmentation_fns = as_functions("dp_augmentation_fns", dp_augmentation_fns)
        self.firstlast, self.accumulate, self.gamma = firstlast, accumulate, check_float("gamma", gamma, 0, 1)
        self.synchronized_reset, self.include_images = synchronized_reset, include_images
        self.terminate_on_truncation = terminate_on_truncation
        self.seed_mode = check_choice("seed_mode", seed_mode, ("repeat", "distinct"))

    def __call__(self, source: Any) -> IterDataPipe:
        single = isinstance(source, (str, Mapping, *LIVE)) or callable(source)
        envs = [source] if single else list(source if isinstance(source, Iterable) else MapToIterConverter(source))
        if not envs:
            raise ValueError("source is empty: it needs at least one env")
        if not self.type_tfms:
            envs = [resolve(env) for env in envs]
        pipe: Any = TypeTransformer(Mapper(envs), [*self.type_tfms, GymTypeTransform])  # type: ignore[arg-type]
        pipe = Cycler(InMemoryCacheHolder(MapToIterConverter(pipe)))
        options = self.synchronized_reset, self.include_images, self.terminate_on_truncation
        pipe = GymStepper(pipe, self.agent, self.seed, *options, seed_mode=self.seed_mode)
        pipe = NStepper(NSkipper(pipe, self.nskips, self.accumulate, self.gamma), self.nsteps)
        pipe = FirstLastMerger(pipe, self.gamma) if self.firstlast else NStepFlattener(pipe)
        if self.n is not None:
            pipe = RowLimit(pipe, self.n, len(envs))
        pipe = StepBatcher(Transform(pipe, self.item_tfms) if self.item_tfms else pipe, self.bs)
        pipe = Transform(pipe, self.batch_tfms) if self.batch_tfms else pipe
        for augment in self.dp_augmentation_fns:
            result = augment(pipe)
            if isinstance(result, dict):  # a graph, as replace_dp and its like return
                ((result, _),) = result.values()
            if not isinstance(result, IterDataPipe | None):
                raise TypeError(f"each of dp_augmentation_fns must return a pipe or None, not {result!r}")
            pipe = pipe if result is None else result
        return pipe


class RowLimit(Pipe):
    """Ends each pass after this worker's share of `n` steps."""

    def __init__(self, source_datapipe: Iterable[Any], n: int, envs: int) -> None:
        super().__init__()
        self.source_datapipe, self.n, self.envs = source_datapipe, n, envs

    def _items(self, fresh: bool) -> Iterator[Any]:
        share, source = shard_of(self).share(self.n, self.envs), iter(self.source_datapipe)
        while self._pass.used < share and (step := next(source, None)) is not None:
            self._pass.total += 1
            yield step


class Transform(Pipe):
    """Applies functions in turn to each item. Unlike torch's `Mapper`, it can take a lambda to a spawned worker."""

    def __init__(self, source_datapipe: Iterable[Any], functions: list[Callable[..., Any]]) -> None:
        super().__init__()
        self.source_datapipe, self._functions = source_datapipe, Portable(functions)

    def _items(self, fresh: bool) -> Iterator[Any]:
        for item in self.source_datapipe:
            for function in self._functions.value:
                item = function(item)
            yield item
