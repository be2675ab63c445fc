"""Builds the Cython modules of `fastrl_lite/_core`. The version and the requirements come from settings.ini."""

import os
import shlex
import subprocess
import sysconfig
from configparser import ConfigParser
from pathlib import Path

import numpy as np
from Cython.Build import cythonize
from setuptools import Extension, setup

CORE = Path("fastrl_lite/_core")
SHARED_MODULE = "fastrl_lite._core._cython"  # Cython's support code, compiled once and not into every module
SANITIZE = os.environ.get("FASTRL_LITE_SANITIZE") == "1"  # see `make sanitize`

NO_COMPILER = """
fastrl_lite compiles its core as it is installed, and found no working C compiler with Python's headers. Install them:
  Debian, Ubuntu, WSL 2:  sudo apt install gcc python3-dev
  Fedora:                 sudo dnf install gcc python3-devel
  macOS:                  xcode-select --install
  conda:                  conda install -c conda-forge c-compiler
"""


def check_compiler() -> None:
    compiler = os.environ.get("CC") or sysconfig.get_config_var("CC")
    command = [*shlex.split(compiler), "-fsyntax-only", f"-I{sysconfig.get_path('include')}", "-xc", "-"]
    try:
        subprocess.run(command, input=b"#include <Python.h>", check=True)
    except (OSError, subprocess.CalledProcessError):
        raise SystemExit(NO_COMPILER) from None


def extension(name: str, sources: list[str]) -> Extension:
    sanitizer = ["-fsanitize=address", "-fno-omit-frame-pointer", "-g1"] if SANITIZE else []
    return Extension(
        name,
        sources,
        include_dirs=[str(CORE), np.get_include()],
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION")],
        # No -march, so that a wheel runs on any processor. No fused multiply-add, so that all give the same rows.
        extra_compile_args=["-O2", "-g0", "-ffp-contract=off", *sanitizer, *shlex.split(os.environ.get("CFLAGS", ""))],
        extra_link_args=sanitizer,
    )


modules = [extension(f"fastrl_lite._core.{path.stem}", [str(path)]) for path in sorted(CORE.glob("*.pyx"))]
directives = {
    "language_level": 3,
    "boundscheck": SANITIZE,
    "initializedcheck": SANITIZE,
    "wraparound": False,
    "cdivision": True,
    "auto_pickle": False,
}

settings = ConfigParser(default_section="unused")  # so that [extras] does not inherit [DEFAULT]
settings.read(Path(__file__).with_name("settings.ini"), encoding="utf-8")
package = settings["DEFAULT"]

check_compiler()
setup(
    version=package["version"],
    description=package["description"],
    install_requires=package["requirements"].split(),
    extras_require={name: needs.split() for name, needs in settings["extras"].items()},
    options={"build_ext": {"parallel": os.cpu_count()}},
    ext_modules=cythonize(
        [extension(SHARED_MODULE, [str(CORE / "_cython.c")]), *modules],
        build_dir="build/cython",
        shared_utility_qualified_name=SHARED_MODULE,
        compiler_directives=directives,
    ),
)
