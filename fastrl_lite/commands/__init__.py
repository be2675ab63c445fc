"""The commands of `fastrl-lite`. Their flags are promised; these functions are not."""

from collections.abc import Callable

from fastrl_lite.commands import collect, convert, inspect

COMMANDS: dict[str, Callable[..., None]] = {
    "collect": collect.collect,
    "inspect": inspect.inspect,
    "convert": convert.convert,
}
