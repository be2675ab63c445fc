"""A damaged cache of compiled kernels costs a compilation, and no more."""

import importlib.util
import sys

import pytest

SOURCE = """
from fastrl_lite.data.kernels import kernel

@kernel
def add_marker(number):
    return number + 0x1122334455
"""
MARKER = 0x1122334455


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Loads the kernel afresh, as a new process would, checks its result, and says whether it came from the cache."""
    (source := tmp_path / "marked.py").write_text(SOURCE)
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))

    def run():
        spec = importlib.util.spec_from_file_location("marked", source)
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, "marked", module)
        spec.loader.exec_module(module)
        assert module.add_marker(1) == MARKER + 1
        return bool(module.add_marker.stats.cache_hits)

    return run


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[: len(data) // 2], lambda data: bytes(len(data))],
    ids=["empty", "cut", "zeroed"],
)
def test_a_damaged_file_is_compiled_and_cached_again(run, tmp_path, suffix, damage):
    assert not run()
    (path,) = tmp_path.rglob(f"*.{suffix}")
    path.write_bytes(damage(path.read_bytes()))
    assert [run(), run()] == [False, True]


def test_changed_machine_code_is_not_run(run, tmp_path):
    run()
    (path,) = tmp_path.rglob("*.nbc")
    path.write_bytes(path.read_bytes().replace(MARKER.to_bytes(5, "little"), bytes(5)))
    assert [run(), run()] == [False, True]


def test_a_cache_that_cannot_be_written_is_done_without(run, tmp_path):
    run()
    (path,) = tmp_path.rglob("*.nbi")
    path.unlink(), path.mkdir()
    assert [run(), run()] == [False, False]
