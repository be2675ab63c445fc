import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import fastrl_lite
from fastrl_lite._optional import require

CHECKOUT = Path(__file__).parents[1]
OPTIONAL = "ale_py datasets envpool h5py lz4 matplotlib minari PIL psycopg pyarrow ray redis sqlalchemy tensordict"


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


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_the_main_job_outside_the_checkout(tmp_path, source):
    copy, site = tmp_path / "copy", tmp_path / "site"
    shutil.copytree(CHECKOUT / "fastrl_lite", copy / "fastrl_lite", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("settings.ini", "setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(CHECKOUT / name, copy)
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
    assert (site / "fastrl_lite" / "py.typed").exists() and list(site.glob("fastrl_lite/**/*.nbi"))  # its own kernels
