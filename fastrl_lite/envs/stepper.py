"""What the two steppers share: arguments, workers, saving and closing."""

import os
import pickle
import warnings
from collections.abc import Iterable
from typing import Any

import cloudpickle

from fastrl_lite._arguments import check_optional_int
from fastrl_lite.agents.driver import check_agent
from fastrl_lite.datapipes.pipe import torch_is_traversing
from fastrl_lite.datapipes.sharding import Divided
from fastrl_lite.envs.fields import InfoKeys
from fastrl_lite.envs.handle import EnvHandle
from fastrl_lite.envs.seeding import later_seed


class Stepper(Divided):
    """Subclasses keep all progress in `_run`, which has `handles()`, `frozen()` and `adopt(shard, copied)`."""

    _run: Any

    def __init__(self, agent: Any, seed: int | None, terminate_on_truncation: bool, info_keys: Iterable[str]) -> None:
        super().__init__()
        self.agent = check_agent(agent)
        self.seed = check_optional_int("seed", seed, 0)
        self.terminate_on_truncation = bool(terminate_on_truncation)
        self.info_keys = InfoKeys(info_keys).keys
        self._closed = False
        self._process: int | None = os.getpid()
        self._run = self._new_run()

    def _new_run(self) -> Any:
        raise NotImplementedError

    def _settle(self) -> None:
        """Before a pass: take up this worker's envs, if this is a copy of a stepper from elsewhere."""
        if self._closed:
            raise ValueError(f"this {type(self).__name__} has been closed")
        copied, self._process = self._process != os.getpid(), os.getpid()
        self._run.adopt(self._shard, copied)
        if copied and (warning := _loss_warning(self._run.handles())):
            warnings.warn(warning, stacklevel=2)

    def _repeats(self) -> bool:
        return self.seed is not None or bool(self._run.handles())

    def _new_life(self, life: int) -> None:
        self.seed = later_seed(self.seed, life)
        self._run = self._new_run()

    def _save(self) -> dict[str, Any]:
        self._settle()
        run = self._run.frozen()
        return super()._save() | {"run": run, "warning": _loss_warning(run.handles())}

    def _load(self, saved: dict[str, Any]) -> None:
        super()._load(saved)
        if self._process == os.getpid():
            for handle in self._run.handles():
                handle.close()
        self._run, self._process = saved["run"], os.getpid()

    def _close(self) -> None:
        self._closed = True
        for handle in self._run.handles():
            handle.close()

    def __enter__(self) -> Any:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        if torch_is_traversing():
            return {}  # a stepper divides its own source, and torch could not pickle the factories in it
        # By value, so that envs and agents defined in a notebook reach a spawned worker.
        return {"pickled": cloudpickle.dumps(dict(super().__getstate__(), _run=self._run.frozen(), _process=None))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(pickle.loads(state["pickled"]))


def _loss_warning(handles: Iterable[EnvHandle]) -> str | None:
    return next((f"{handle.lost}, so such envs start new episodes" for handle in handles if handle.lost), None)
