"""A loader's workers report what goes wrong, and end when nobody can use them any more."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from servers import wait_until
from toy_envs import count, vector_stepper

import fastrl_lite as fl

pytestmark = [pytest.mark.filterwarnings("ignore:.*Lambda|.*Local function"), pytest.mark.timeout(120)]


def test_an_error_of_a_local_class_reaches_the_parent():
    class Mine(Exception):
        pass

    def fail(rows):
        raise Mine("in a worker")

    with pytest.raises(Mine, match="in a worker"):
        list(fl.data_loader(vector_stepper([count(3)], 3).map(fail), 1))


def test_an_error_whose_class_cannot_be_copied_keeps_its_name():
    class Locked(Exception):
        lock = threading.Lock()

    def fail(rows):
        raise Locked("in a worker")

    with pytest.raises(RuntimeError, match="Locked: in a worker"):
        list(fl.data_loader(vector_stepper([count(3)], 3).map(fail), 1))


def refuse_to_load():
    raise OSError("not in this process")


class Unloadable:
    def __reduce__(self):
        return refuse_to_load, ()


@pytest.mark.parametrize(
    ("make", "error", "cause"),
    [(lambda rows: (row for row in rows), TypeError, "generator"), (lambda rows: Unloadable(), OSError, "not in this")],
)
def test_an_item_that_cannot_cross_is_an_error(make, error, cause):
    loader = fl.data_loader(vector_stepper([count(3)], 3).map(make), 1)
    for _ in range(2):
        with pytest.raises(error, match=cause):
            list(loader)


def test_a_stop_iteration_from_a_pipe_is_not_taken_for_the_end():
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(fl.data_loader(vector_stepper([count(3)], 3).map(lambda rows: next(iter(())))))


def run_script(script, **options):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.Popen(
        [sys.executable, "-c", script], env=environment, stdout=subprocess.PIPE, text=True, **options
    )


RERUN = """
import gc, multiprocessing, signal
from IPython.core.interactiveshell import InteractiveShell

shell = InteractiveShell.instance()
shell.showtraceback = lambda *args, **kwargs: InteractiveShell._get_exc_info(shell)  # keeps it, and prints nothing
signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
shell.run_cell("import signal, fastrl_lite as fl; from toy_envs import count")
shell.run_cell("_ = list(fl.VectorStepper([count(9)], n=1))")
gc.disable()
for _ in range(3):
    result = shell.run_cell('''
loader = fl.data_loader(fl.VectorStepper([count(9, delay=0.05)] * 2, rollout_len=1), 2)
for number, rows in enumerate(loader):
    if number == 1:
        signal.setitimer(signal.ITIMER_REAL, 0.1)
''')
    print(type(result.error_in_exec).__name__, len(multiprocessing.active_children()))
"""


def test_rerunning_an_interrupted_cell_leaves_only_its_new_workers(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    assert run_script(RERUN).communicate()[0].splitlines() == ["KeyboardInterrupt 2"] * 3


HANGING = """
import os, time, fastrl_lite as fl

def hang(observations):
    os.write(1, b"%d\\n" % os.getpid())  # in one write, or two workers' lines could mix
    time.sleep(600)

list(fl.data_loader(fl.VectorStepper(["CartPole-v1"] * 2, hang), 2, multiprocessing_context=CONTEXT))
"""


def is_running(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("context", ["fork", "forkserver"])
def test_hanging_workers_end_when_the_parent_is_killed(context):
    parent = run_script(HANGING.replace("CONTEXT", repr(context)), stderr=subprocess.DEVNULL)
    workers = [int(parent.stdout.readline()) for _ in range(2)]
    try:
        parent.kill()
        parent.wait()
        wait_until(lambda: not any(map(is_running, workers)), "the workers to end")
    finally:
        for worker in filter(is_running, workers):
            os.kill(worker, signal.SIGKILL)


def test_one_ctrl_c_ends_a_step_that_hangs():
    def hang(observations):
        signal.raise_signal(signal.SIGINT)
        time.sleep(600)

    with pytest.raises(KeyboardInterrupt):
        list(vector_stepper([count(3)], 3, hang))
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
