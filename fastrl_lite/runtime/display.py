"""A pipeline as text and HTML. torch puts reprs into errors, so these are cheap and touch no storage."""

import inspect
import reprlib

from fastrl_lite._arguments import signature_of
from fastrl_lite.data.display import html_table
from fastrl_lite.runtime.graph import pipe_name, sources


def chain_text(pipe: object) -> str:
    return "\n  -> ".join(f"{name}({arguments})" for name, arguments in _chain(pipe))


def chain_html(pipe: object) -> str:
    return html_table("Pipeline, from its source on", ["pipe", "arguments"], _chain(pipe))


def _chain(pipe: object) -> list[list[str]]:
    links: list[list[str]] = []
    seen = set()
    while pipe is not None and id(pipe) not in seen:
        seen.add(id(pipe))
        agent = vars(pipe).get("agent")
        source = next((source for source in sources(pipe) if source is not agent), None)
        links.insert(0, [pipe_name(pipe), ", ".join(_arguments(pipe, source))])
        pipe = source
    return links


def _arguments(pipe: object, source: object) -> list[str]:
    shown = []
    for name, parameter in signature_of(type(pipe).__init__).parameters.items():
        value = getattr(pipe, name, parameter.default)
        if value is source or value is parameter.empty or value is None:
            continue
        is_dull_default = value is parameter.default and (isinstance(value, bool | tuple) or callable(value))
        if not is_dull_default:
            shown.append(f"{name}={_brief(value)}")
    return shown


def _brief(value: object) -> str:
    if isinstance(value, list | tuple):
        rest = f", ... {len(value)} in all" if len(value) > 3 else ""
        return f"[{', '.join(map(_brief, value[:3]))}{rest}]"
    if isinstance(value, str):
        return repr(value)
    if isinstance(value, int | float | dict):
        return reprlib.repr(value)
    if inspect.isroutine(value) or inspect.isclass(value):
        return value.__name__
    location = getattr(value, "__dict__", {}).get("location")  # not a property, which might ask a server
    return f"{type(value).__name__}({location!r})" if isinstance(location, str) else type(value).__name__
