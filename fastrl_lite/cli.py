"""The `fastrl-lite` command. Its flags and help come from the signatures in `commands/`."""

import inspect
import os
import re
import sys
import warnings

from fastcore.script import anno_parser

from fastrl_lite import __version__
from fastrl_lite._interrupts import deferred
from fastrl_lite.commands import COMMANDS
from fastrl_lite.data.display import printable
from fastrl_lite.errors import StorageError

_GYMNASIUM_COLOUR = re.compile(r"\A\x1b\[33m(.*)\x1b\[0m\Z", re.DOTALL)  # around each of its warnings


def main(arguments: list[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    if arguments is None:
        arguments = sys.argv[1:]
    name = arguments[0] if arguments else ""
    if name == "--version":
        print(f"fastrl-lite {__version__}")
        return 0
    if name in ("-h", "--help"):
        print(_usage())
        return 0
    if name not in COMMANDS:
        if name:
            print(f"fastrl-lite: error: unknown command {name!r}", file=sys.stderr)
        print(_usage(), file=sys.stderr)
        return 2
    return _run(name, arguments[1:])


def _run(name: str, arguments: list[str]) -> int:
    command = COMMANDS[name]
    parsed = vars(anno_parser(command, prog=f"fastrl-lite {name}").parse_args(arguments))
    options = {key: parsed[key] for key in inspect.signature(command).parameters}  # fastcore adds flags of its own
    try:
        # A Ctrl-C that was raised at once could land in a finalizer, as h5py has many, and be swallowed there.
        with deferred, warnings.catch_warnings():
            warnings.showwarning = _show_warning
            command(**options)
    except KeyboardInterrupt:
        print("fastrl-lite: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # the reader of our output, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except Exception as error:
        if os.environ.get("FASTRL_LITE_TRACEBACK"):
            raise
        print(f"fastrl-lite: error: {printable(_cause(error).strip())}", file=sys.stderr)
        return 1
    return 0


def _usage() -> str:
    commands = [f"  {name:9}{command.__doc__}" for name, command in COMMANDS.items()]
    return "\n".join(["usage: fastrl-lite COMMAND [--help]", "", *commands])


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    text = _GYMNASIUM_COLOUR.sub(r"\1", str(message))
    print(f"fastrl-lite: warning: {printable(text)}", file=sys.stderr)


def _cause(error: Exception) -> str:
    """What went wrong, without the traceback. An error that we do not raise on purpose also gets its type."""
    text = str(error).partition("\nThis exception is thrown by")[0]  # torch's addition
    if "Original Traceback" in text:  # from a worker
        text = text.rpartition(f"{type(error).__name__}: ")[2].strip()
    if isinstance(error, StorageError | ValueError | TypeError | ImportError | OSError):
        return text
    return f"{type(error).__name__}: {text} (set FASTRL_LITE_TRACEBACK=1 to see where)"
