"""The methods that put a pipe after another, or after a loader. Each only builds the class that it returns."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import torch.utils.data

if TYPE_CHECKING:
    from fastrl_lite import pipes
    from fastrl_lite.datapipes import iter as datapipes
    from fastrl_lite.datapipes.transforms import Column
    from fastrl_lite.pipes.critics import RowFunction
    from fastrl_lite.pipes.episode_hook import Episode
    from fastrl_lite.pipes.replay import SampledBuffer
    from fastrl_lite.places import RowBuffer, RowSink
else:

    class _Later:
        """A module that builds on this one, and so cannot be imported yet."""

        def __init__(self, name: str) -> None:
            self._name = name

        def __getattr__(self, name: str) -> Any:
            return getattr(importlib.import_module(self._name), name)

    pipes, datapipes = _Later("fastrl_lite.pipes"), _Later("fastrl_lite.datapipes.iter")

Item = TypeVar("Item", covariant=True)


class PipeMethods:
    """The methods of every pipe and loader of ours."""

    if TYPE_CHECKING:

        def __iter__(self) -> Iterator[Any]: ...

    def nskip(self, n: int = 1, accumulate: bool = True, gamma: float = 0.99) -> pipes.NSkipper:
        """Keep an episode's first step, its last, and those whose `step_n` is a multiple of `n`.

        Args:
            n: The stride. The agent still acts at every step.
            accumulate: Whether a kept step is merged with those dropped just before it. If not, their rewards are
                lost, and they leave gaps that no window crosses.
            gamma: The discount factor for merging. The rows carry it, and later pipes must use the same.
        """
        return pipes.NSkipper(self, n, accumulate, gamma)

    def nstep(self, n: int = 1) -> pipes.NStepper:
        """Group steps into sliding windows, for n-step returns.

        Every step starts one window of up to `n` consecutive steps of its episode. Follow it with `firstlast` to merge
        each window into one transition.

        Args:
            n: The longest window. An episode's end, a gap in it, or the source's end releases shorter ones.
        """
        return pipes.NStepper(self, n)

    def firstlast(self, gamma: float = 0.99) -> pipes.FirstLastMerger:
        """Merge each window of `nstep` into one row, with its discounted reward and the `discount` to bootstrap with.

        Args:
            gamma: The discount factor. The rows carry it, except after `nstep(1)`, which merges nothing.
        """
        return pipes.FirstLastMerger(self, gamma)

    def flatten_nstep(self) -> pipes.NStepFlattener:
        """Give the steps of each window of `nstep` in turn, so a step comes once for each window that it is in."""
        return pipes.NStepFlattener(self)

    def batch_steps(self, bs: int = 1, drop_last: bool = False) -> pipes.StepBatcher:
        """Join or cut steps and batches into `StepBatch`es of one size.

        Args:
            bs: The rows in a batch.
            drop_last: Whether to drop the shorter batch that the source's end releases.
        """
        return pipes.StepBatcher(self, bs, drop_last)

    def group_rows(self, field: str, size: int) -> pipes.RowGrouper:
        """Give a `StepBatch` for each `size` rows that share a value, such as the responses to one prompt.

        Args:
            field: The field that holds the value, which may be numbers or text.
            size: The rows in a group. Groups that are still short at the source's end are dropped, with a warning.
        """
        return pipes.RowGrouper(self, field, size)

    def sink(self, target: RowBuffer | RowSink) -> pipes.StorageSink:
        """Write each item to a buffer or a store, then pass it on. `run()` on the result drains one pass.

        Args:
            target: A `ReplayBuffer`, a store, or anything with `add` and `extend` or with `write`.
        """
        return pipes.StorageSink(self, target)

    def replay(
        self,
        buffer: SampledBuffer,
        batch_size: int,
        samples_per_insert: float,
        warmup: int = 0,
        *,
        count_existing: bool = False,
        fields: str | Iterable[str] | None = None,
    ) -> pipes.Replay:
        """Pull from this pipe, which fills `buffer`, and give samples of the buffer at a fixed replay ratio.

        Args:
            buffer: The buffer to sample.
            batch_size: The rows in a sample.
            samples_per_insert: The rows to sample for each row pulled.
            warmup: The rows to pull before the first sample. They earn none.
            count_existing: Whether rows that are in the buffer already count toward `warmup`.
            fields: Read only these fields, or dotted parts of fields, for a sample.
        """
        return pipes.Replay(
            self, buffer, batch_size, samples_per_insert, warmup, count_existing=count_existing, fields=fields
        )

    def rollouts(self, size: int, count: int | None = None, *, exact: bool | None = None) -> pipes.Rollouts:
        """Give batches for an on-policy learner, each stepped only after it was asked for.

        Args:
            size: The least rows in a rollout. Envs step together, so it has fewer than `size` plus their number.
            count: The rollouts in a pass. By default, as many as the source has rows for.
            exact: Give exactly `size` rows. Envs in a list are stepped no further than that; of a vector env or a game,
                the surplus of the last call is left out. It is the default with several `torch.distributed` ranks.
        """
        return pipes.Rollouts(self, size, count, exact=exact)

    def gae(self, value: RowFunction, gamma: float = 0.99, lam: float = 0.95) -> pipes.GAE:
        """Add `advantage`, `value_target` and `value` to each batch of steps, by generalized advantage estimation.

        Args:
            value: The critic, which gives `[rows]` or `[rows, 1]`. A parameter that is named like a field with a
                `next_` twin gets that field, as in `value(state, memory)` or `value(global_state)`. A first parameter
                of any other name gets `state`.
            gamma: The discount factor.
            lam: The decay of the trace, from 0 for one-step TD errors to 1 for Monte Carlo returns.
        """
        return pipes.GAE(self, value, gamma, lam)

    def vtrace(
        self, value: RowFunction, log_prob: RowFunction, gamma: float = 0.99, rho_max: float = 1, c_max: float = 1
    ) -> pipes.VTrace:
        """As `gae`, for rows of an older policy, by the V-trace of IMPALA. The rows need the actor's `log_prob`.

        Args:
            value: The critic. `value(state)` gives `[rows]` or `[rows, 1]`.
            log_prob: The learner's `log_prob(state, action)`.
            gamma: The discount factor.
            rho_max: Where the importance ratio is clipped in each TD error and advantage.
            c_max: Where it is clipped in the trace.
        """
        return pipes.VTrace(self, value, log_prob, gamma, rho_max, c_max)

    def returns_to_go(self, gamma: float = 1, *, unfinished: Literal["drop", "partial"] = "drop") -> pipes.ReturnsToGo:
        """Add `return_to_go`: the discounted sum of the rewards from each step to its episode's end.

        Args:
            gamma: The discount factor.
            unfinished: With "drop", rows whose return is unknown wait for a stepper's next pass, or are left out with
                a warning. With "partial", they get the sum of the rewards that there are.
        """
        return pipes.ReturnsToGo(self, gamma, unfinished=unfinished)

    def scale_rewards(self, gamma: float = 0.99, clip: float | None = 10) -> pipes.RewardScaler:
        """Divide `reward` by the running deviation of the discounted return. `total_reward` stays raw.

        Args:
            gamma: The discount factor of the return.
            clip: The largest size of a scaled reward, or None for no limit.
        """
        return pipes.RewardScaler(self, gamma, clip)

    def on_episode(
        self, fn: Callable[[Episode], object], info: Iterable[str] = (), *, in_workers: bool = False
    ) -> pipes.EpisodeHook:
        """Pass items on, and call a function once for each finished episode.

        Args:
            fn: It gets a dict of `episode_id`, `env_id`, `length`, `return` and `end`, with `agent_id` in a game, and
                `rows_seen`: the rows that have passed this pipe, for a logger's step.
            info: Names of fields, such as a stepper's `info_keys`. The dict has the last row's `next_NAME` as `NAME`.
            in_workers: Whether it may run in workers, where each has its own copy of `fn` and of all that it changes.
        """
        return pipes.EpisodeHook(self, fn, info, in_workers=in_workers)

    def prefetch(self, n: int = 2, device: torch.device | str | int | None = None) -> pipes.Prefetcher:
        """Run the pipes before it in a thread, so that the next items are made while the learner works on this one.

        For a checkpoint, put it inside a loader: `data_loader(pipe.prefetch()).state_dict()` saves the queued items.

        Args:
            n: The most items that are ready or in the making.
            device: Where to move each item's tensors, through pinned memory if it is a GPU.
        """
        return pipes.Prefetcher(self, n, device)

    def map(self, fn: Callable[..., Any], input_col: Column = None, output_col: Column = None) -> datapipes.Mapper:
        """Give `fn(item)` for each item.

        Args:
            fn: Any callable. A lambda reaches spawned workers too.
            input_col: The key or position, or several, whose values `fn` gets in place of the whole item.
            output_col: Where its result goes then: by default, in place of the input. -1 appends it.
        """
        return datapipes.Mapper(self, fn, input_col, output_col)

    def filter(self, filter_fn: Callable[..., Any], input_col: Column = None) -> datapipes.Filter:
        """Keep the items for which a function is true. A batch is one item: to drop some of its rows, use `map`.

        Args:
            filter_fn: It returns one truth value.
            input_col: The key or position, or several, whose values it gets in place of the whole item.
        """
        return datapipes.Filter(self, filter_fn, input_col)

    def batch(
        self, batch_size: int, drop_last: bool = False, wrapper_class: type[list[Any]] = torch.utils.data.DataChunk
    ) -> datapipes.Batcher:
        """Give lists of items. For one `StepBatch` of so many rows, use `batch_steps`.

        Args:
            batch_size: The items in a list.
            drop_last: Whether to drop the shorter list that the source's end releases.
            wrapper_class: The kind of list.
        """
        return datapipes.Batcher(self, batch_size, drop_last, wrapper_class)

    def unbatch(self, unbatch_level: int = 1) -> datapipes.UnBatcher:
        """Give the items of each list in turn.

        Args:
            unbatch_level: How many levels of lists to undo, or -1 for all.
        """
        return datapipes.UnBatcher(self, unbatch_level)

    def collate(
        self,
        conversion: Callable[..., Any] = torch.utils.data.default_collate,
        collate_fn: Callable[..., Any] | None = None,
    ) -> datapipes.Collator:
        """Turn each list of items into tensors, as a DataLoader does.

        Args:
            conversion: The function that does it.
            collate_fn: Another name for the same, which wins if it is given.
        """
        return datapipes.Collator(self, conversion, collate_fn)

    def shuffle(self, *, buffer_size: int = 10000, unbatch_level: int = 0) -> datapipes.Shuffler:
        """Give the items in a random order, which a loader seeds, or else torch's global generator.

        Args:
            buffer_size: The items that it holds and draws from.
            unbatch_level: How many levels of lists to undo first, or -1 for all.
        """
        return datapipes.Shuffler(self, buffer_size=buffer_size, unbatch_level=unbatch_level)

    def sharding_filter(self) -> datapipes.ShardingFilter:
        """Deal the items out among workers in turn. Our steppers and readers divide themselves, and need none."""
        return datapipes.ShardingFilter(self)

    def header(self, limit: int | None = 10) -> datapipes.Header:
        """Give the first items of each pass, and pull none beyond them. A stepper goes on, and a list starts again.

        Args:
            limit: The items in a pass, in each worker, or None for all. A batch is one item.
        """
        return datapipes.Header(self, limit)

    def cycle(self, count: int | None = None) -> datapipes.Cycler:
        """Repeat this pipe's passes.

        Args:
            count: How many passes make one, or None for no end.
        """
        return datapipes.Cycler(self, count)

    def in_memory_cache(self) -> datapipes.InMemoryCacheHolder:
        """Read this pipe once, and give the same objects at every pass."""
        return datapipes.InMemoryCacheHolder(self)

    def zip(self, *others: Iterable[Any]) -> datapipes.Zipper:
        """Give tuples of an item from this pipe and one from each of the others, until one of them ends."""
        return datapipes.Zipper(self, *others)

    def mux(self, *others: Iterable[Any]) -> datapipes.Multiplexer:
        """Give an item from this pipe and from each of the others in turn, until one of them ends."""
        return datapipes.Multiplexer(self, *others)

    def concat(self, *others: Iterable[Any]) -> datapipes.Concater:
        """Give a pass of this pipe, and then one of each of the others."""
        return datapipes.Concater(self, *others)

    def fork(
        self, num_instances: int, buffer_size: int = 1000, copy: Literal["shallow", "deep"] | None = None
    ) -> list[datapipes.Branch]:
        """Make several pipes that each give every item of this one.

        Args:
            num_instances: How many.
            buffer_size: How far one may fall behind another before a `BufferError`, or -1 for no limit.
            copy: Whether each gets copies of the items.
        """
        return datapipes.Forker(self, num_instances, buffer_size, copy)

    def demux(
        self,
        num_instances: int,
        classifier_fn: Callable[[Any], int | None],
        drop_none: bool = False,
        buffer_size: int = 1000,
    ) -> list[datapipes.Branch]:
        """Make several pipes that share out the items of this one.

        Args:
            num_instances: How many.
            classifier_fn: It returns the position of the pipe that gets an item.
            drop_none: Whether an item for which it returns None is dropped. If not, that is an error.
            buffer_size: How many items may wait for the others before a `BufferError`, or -1 for no limit.
        """
        return datapipes.Demultiplexer(self, num_instances, classifier_fn, drop_none, buffer_size)


class IterDataPipe(PipeMethods, torch.utils.data.IterDataPipe[Item]):
    """torch's `IterDataPipe` with our methods: the base of a pipe that has an `__iter__` of its own.

    A `Stage` is easier to write, and resumes by itself.
    """

    # These differ from torch's stubs. Named here, they are no error in a subclass that has several bases.
    collate = PipeMethods.collate  # type: ignore[assignment]
    sharding_filter = PipeMethods.sharding_filter  # type: ignore[assignment]
    fork, demux = PipeMethods.fork, PipeMethods.demux  # type: ignore[assignment]


for _name, _method in vars(PipeMethods).items():  # torch's own pipes get those that they lack
    if not _name.startswith("_") and _name not in torch.utils.data.IterDataPipe.functions:
        torch.utils.data.IterDataPipe.register_function(_name, _method)
