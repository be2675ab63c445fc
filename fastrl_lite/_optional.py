"""Late imports of optional dependencies."""

import importlib
import importlib.metadata
import json
import shlex
from pathlib import Path
from typing import Any


def require(module: str, extra: str) -> Any:
    """Import `module`, or say how to install the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"this needs {module} ({error}). Install it with: {_install_command(extra)}") from error


def _install_command(extra: str) -> str:
    # The bare name would find nothing on PyPI, so point at the place that this copy came from.
    checkout = Path(__file__).resolve().parent.parent
    if (checkout / "settings.ini").exists():
        return f"pip install -e {shlex.quote(f'{checkout}[{extra}]')}"
    try:
        origin = json.loads(importlib.metadata.distribution("fastrl_lite").read_text("direct_url.json") or "")
    except (importlib.metadata.PackageNotFoundError, ValueError):
        return f"pip install '.[{extra}]' (in a checkout of fastrl_lite)"
    url = f"git+{origin['url']}" if "vcs_info" in origin else origin["url"]
    return f"pip install {shlex.quote(f'fastrl_lite[{extra}] @ {url}')}"
