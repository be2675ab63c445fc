"""The `fastrl-lite` command. Its flags and help come from the signatures in `commands/`."""

import inspect
import os
import sys
import warnings
from typing import Any

from fastcore.script import anno_parser

from fastrl_lite import __version__
from fastrl_lite.commands import COMMANDS
from fastrl_lite.errors import StorageError


def main(arguments: list[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or [""]
    if name == "--version":
        print(f"fastrl-lite {__version__}")
        return 0
    if name not in COMMANDS:
        asked = name in ("-h", "--help")
        print(_usage(name if name and not asked else None), file=sys.stdout if asked else sys.stderr)
        return 0 if asked else 2
    command = COMMANDS[name]
    parsed = vars(anno_parser(command, prog=f"fastrl-lite {name}").parse_args(rest))
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            command(**{key: parsed[key] for key in inspect.signature(command).parameters})
    except KeyboardInterrupt:
        print("fastrl-lite: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # the reader of our output, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except Exception as error:
        if os.environ.get("FASTRL_LITE_TRACEBACK"):
            raise
        print(f"fastrl-lite: error: {_cause(error)}", file=sys.stderr)
        return 1
    return 0


def _usage(unknown: str | None) -> str:
    lines = [f"fastrl-lite: error: unknown command {unknown!r}"] if unknown else []
    lines += ["usage: fastrl-lite COMMAND [--help]", ""]
    return "\n".join(lines + [f"  {name:9}{command.__doc__}" for name, command in COMMANDS.items()])


def _show_warning(message: Any, *_: Any, **__: Any) -> None:
    print(f"fastrl-lite: warning: {message}", file=sys.stderr)


def _cause(error: Exception) -> str:
    text = str(error).partition("\nThis exception is thrown by")[0]  # torch's addition
    if "Original Traceback" in text:  # from a worker
        text = text.rpartition(f"{type(error).__name__}: ")[2].strip()
    if isinstance(error, StorageError | ValueError | TypeError | ImportError | OSError):
        return text
    return f"{type(error).__name__}: {text} (set FASTRL_LITE_TRACEBACK=1 to see where)"
