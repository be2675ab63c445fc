"""Late imports of optional dependencies."""

import importlib
import importlib.metadata
import json
import shlex
from pathlib import Path
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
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
    origin = _installed_from()
    if origin is None:
        return f"pip install '.[{extra}]' (in a checkout of fastrl_lite)"
    return f"pip install {shlex.quote(f'fastrl_lite[{extra}] @ {origin}')}"


def _installed_from() -> str | None:
    """The URL that pip recorded for this copy, if any."""
    try:
        recorded = importlib.metadata.distribution("fastrl_lite").read_text("direct_url.json")
        origin = json.loads(recorded or "")
    except (importlib.metadata.PackageNotFoundError, ValueError):
        return None
    return f"git+{origin['url']}" if "vcs_info" in origin else origin["url"]
