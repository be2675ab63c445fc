"""A pipeline as text and HTML. torch puts reprs into errors, so these are cheap and touch no storage."""

import inspect
import reprlib
from typing import Any

from fastrl_lite.data.display import html_table
from fastrl_lite.datapipes.graph import sources


def chain_text(pipe: Any) -> str:
    return "\n  -> ".join(f"{name}({arguments})" for name, arguments in _chain(pipe))


def chain_html(pipe: Any) -> str:
    return html_table("Pipeline, from its source on", ["pipe", "arguments"], _chain(pipe))


def _chain(pipe: Any) -> list[list[str]]:
    links: list[list[str]] = []
    seen = set()
    while pipe is not None and id(pipe) not in seen:
        seen.add(id(pipe))
        agent = vars(pipe).get("agent")
        source = next((source for source in sources(pipe) if source is not agent), None)
        name = type(pipe).__name__.replace("IterDataPipe", "").replace("MapDataPipe", "")
        links.insert(0, [name, ", ".join(_arguments(pipe, source))])
        pipe = source
    return links


def _arguments(pipe: Any, source: Any) -> list[str]:
    shown = []
    for name, parameter in inspect.signature(type(pipe).__init__).parameters.items():
        value = getattr(pipe, name, parameter.default)
        if value is not source and value is not parameter.empty and value is not None:
            at_default = value is parameter.default and (isinstance(value, bool | tuple) or callable(value))
            shown += [] if at_default else [f"{name}={_brief(value)}"]
    return shown


def _brief(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_brief, value[:3]))}{f', ... {len(value)} in all' if len(value) > 3 else ''}]"
    if isinstance(value, str):
        return repr(value)
    if isinstance(value, int | float | dict):
        return reprlib.repr(value)
    if isinstance(location := vars(value).get("location") if hasattr(value, "__dict__") else None, str):
        return f"{type(value).__name__}({location!r})"
    return value.__name__ if inspect.isroutine(value) or inspect.isclass(value) else type(value).__name__
