import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import fastrl_lite
from fastrl_lite._optional import require

CHECKOUT = Path(__file__).parents[1]
OPTIONAL = (
    "ale_py av datasets envpool h5py lz4 matplotlib minari PIL psycopg pyarrow ray redis sqlalchemy tensordict zarr "
    "stable_baselines3 torchrl"
)


def python(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], stdout=subprocess.PIPE, text=True, check=True, **options).stdout


def test_importing_loads_no_optional_library():
    loaded = python("-c", "import sys, fastrl_lite.cli; print(*sys.modules)").split()
    assert "fastrl_lite.stores" in loaded and not set(OPTIONAL.split()) & set(loaded)
    assert all(hasattr(fastrl_lite, name) for name in fastrl_lite.__all__)


def test_a_missing_extra_gives_the_command_for_this_checkout():
    with pytest.raises(ImportError) as caught:
        require("a_module_that_nobody_has", "redis")
    assert f"pip install -e '{CHECKOUT}[redis]'" in str(caught.value)


@pytest.fixture
def copy(tmp_path):
    """The files of a clone that an install needs."""
    copy = tmp_path / "copy"
    shutil.copytree(
        CHECKOUT / "fastrl_lite", copy / "fastrl_lite", ignore=shutil.ignore_patterns("__pycache__", "*.so")
    )
    for name in ("settings.ini", "setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(CHECKOUT / name, copy)
    return copy


def test_an_install_with_no_c_compiler_says_what_to_install(copy):
    command = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-index", "--no-build-isolation", copy]
    failed = subprocess.run(command, env=os.environ | {"CC": "no-such-compiler"}, capture_output=True, text=True)
    assert failed.returncode and "apt install gcc" in failed.stderr + failed.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_the_main_job_outside_the_checkout(tmp_path, copy, source, monkeypatch):
    monkeypatch.setenv("CFLAGS", "-O0")  # which compiles several times sooner
    site = tmp_path / "site"
    if source == "wheel":
        python("-m", "build", "--no-isolation", "--outdir", tmp_path, copy)  # through an sdist
        (requirement,) = tmp_path.glob("*.whl")
    else:
        for command in ("init -q", "add .", "-c user.name=test -c user.email=test@example.com commit -qm copy"):
            subprocess.run(["git", *command.split()], cwd=copy, check=True)
        requirement = f"git+{copy.as_uri()}"
    python("-m", "pip", "install", "-q", "--no-deps", "--no-index", "--no-build-isolation", "-t", site, requirement)
    shutil.rmtree(copy)
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    line = "collect CartPole-v1 --steps 1000000 --num-envs 256 --nsteps 3 --seed 0 --out runs/cartpole"
    python(site / "bin" / "fastrl-lite", *line.split(), **outside)
    assert json.loads(python("-m", "fastrl_lite", "inspect", "runs/cartpole", "--json", **outside))["rows"] == 10**6
    (program,) = re.findall("```python\n(.*?)```", (CHECKOUT / "README.md").read_text(), re.DOTALL)
    assert python("-c", program + "print(len(target))", **outside).strip() == "256"
    core = python("-c", "from fastrl_lite._core import ring; print(ring.__file__)", **outside)
    assert core.startswith(str(site)) and (site / "fastrl_lite" / "py.typed").exists()
    assert (site / "fastrl_lite" / "_core" / "ring.pyi").exists()
