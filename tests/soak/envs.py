"""A caller whose envs are in processes, and the faults that befall them."""

import collections
import ctypes
import functools
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from processes import kill

from fastrl_lite import VectorStepper
from soak.faults import PATIENCE_SECONDS, Round

ENVS, WIDTH = 5, 2000
RAISE, HANG = 1, 2
CLONE_NEWNS = 0x20000


def shrink_dev_shm():
    """Give this process, and no other, a /dev/shm of one page. False for a user who may not."""
    if sys.platform != "linux" or ctypes.CDLL(None).unshare(CLONE_NEWNS):
        return False
    commands = "mount --make-rprivate /", "mount -t tmpfs -o size=4k tmpfs /dev/shm"
    return not any(subprocess.run(command.split(), capture_output=True).returncode for command in commands)


def is_alive(pid):
    """An orphan that nobody has reaped is not."""
    try:
        os.kill(pid, 0)
        return sys.platform != "linux" or Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (ProcessLookupError, FileNotFoundError):
        return False


def comes_true(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.001)
    return True


class Ordered(Exception):
    pass


class Steered(gym.Env):
    """Its observation is one number, repeated: at first a random one, and then the last plus 1 plus the action."""

    observation_space = gym.spaces.Box(0, 2**62, (WIDTH,), np.int64)
    action_space = gym.spaces.Discrete(3)

    def __init__(self, number, pids, orders):
        self.number, self.orders, pids[number] = number, orders, os.getpid()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at = int(self.np_random.integers(2**40))
        return np.full(WIDTH, self.at), {}

    def step(self, action):
        if order := self.orders[self.number]:
            self.orders[self.number] = 0
            if order == RAISE:
                raise Ordered
            time.sleep(3600)
        self.at += 1 + int(action)
        return np.full(WIDTH, self.at), self.at % 5, self.at % 11 == 0, False, {}


class Envs:
    """Takes the part of a place. No row may be wrong, and none missing from the middle of an episode."""

    roles = ("caller",)

    def __init__(self):
        self.pids, self.orders = (multiprocessing.RawArray("q", ENVS) for _ in range(2))
        self.counts = {name: multiprocessing.RawValue("q") for name in ("rows", "torn", "lost", "told")}
        self.reported = collections.Counter()

    def start(self, role, rng):
        shrink_dev_shm()
        envs = [functools.partial(Steered, number, self.pids, self.orders) for number in range(ENVS)]
        stepper = VectorStepper(envs, lambda state: state[:, 0] % 3, seed=int(rng.integers(99)), n=23, processes=2)
        pipe = stepper.map(functools.partial(self.check_rows, {}))

        def turn():
            try:
                list(pipe)
            except (Ordered, RuntimeError) as error:
                if not isinstance(error, Ordered) and "killed by signal 9" not in str(error):
                    raise
                self.counts["told"].value += 1
            return 0

        return turn

    def check_rows(self, last, rows):
        at = rows.state[:, :1]
        after = at + 1 + at % 3
        is_right = (rows.state == at).all(1) & (rows.next_state == after).all(1) & (rows.action == at[:, 0] % 3)
        is_right &= (rows.reward == after[:, 0] % 5) & (rows.terminated == (after[:, 0] % 11 == 0))
        self.counts["torn"].value += int((~is_right).sum())
        for env, episode, step_n, state, next_state in zip(
            *(part.tolist() for part in (rows.env_id, rows.episode_id, rows.step_n, at, after))
        ):
            self.counts["lost"].value += step_n > 1 and last.get(env) != (episode, step_n - 1, state)
            last[env] = episode, step_n, next_state
        self.counts["rows"].value += len(rows)

    def check(self, is_final=False):
        before = self.reported
        self.reported = collections.Counter({name: self.counts[name].value for name in ("rows", "torn", "lost")})
        return self.reported - before

    def close(self):
        pass


class EnvRound(Round):
    """A process that outlives its caller, or a fault that the caller is not told of, counts as a stall."""

    def faults(self):
        return {
            "kill": self.kill,
            "Ctrl-C": self.interrupt,
            "SIGSTOP": self.stop,
            "env raises": self.make_env_raise,
            "env hangs": self.make_env_hang,
            "env killed": self.kill_env,
        }

    def goes_on(self):
        return self.stalls("caller") + self.stalls("caller")  # the second turn began after the fault

    def choose_env(self):
        self.goes_on()
        return int(self.rng.integers(ENVS))

    def hang_an_env(self):
        self.place.orders[self.choose_env()] = HANG
        return not comes_true(lambda: not any(self.place.orders))

    def kill(self, role):
        stalls = self.hang_an_env() if self.rng.random() < 0.5 else self.goes_on()
        pids = set(self.place.pids)
        kill(self.children[role])
        stalls += not comes_true(lambda: not any(map(is_alive, pids)))
        self.launch(role)
        return {"stalls": stalls + self.goes_on()}

    def stop(self, role):
        pid = self.place.pids[self.choose_env()]
        os.kill(pid, signal.SIGSTOP)
        time.sleep(0.01)
        os.kill(pid, signal.SIGCONT)
        return {"stalls": self.goes_on()}

    def make_env_hang(self, role):
        stalls = self.hang_an_env()
        os.kill(self.children[role].pid, signal.SIGINT)
        return {"stalls": stalls + self.goes_on()}

    def make_env_raise(self, role):
        return self.expect_an_error(lambda env: self.place.orders.__setitem__(env, RAISE))

    def kill_env(self, role):
        return self.expect_an_error(lambda env: os.kill(self.place.pids[env], signal.SIGKILL))

    def expect_an_error(self, cause):
        env, told = self.choose_env(), self.place.counts["told"]
        before = told.value
        cause(env)
        return {"stalls": (not comes_true(lambda: told.value > before)) + self.goes_on()}
