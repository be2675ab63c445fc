"""`fastrl-lite inspect`."""

import math
from collections.abc import Iterator
from contextlib import closing
from json import dumps
from pathlib import Path
from typing import Any

from fastrl_lite.buffers import ReplayBuffer
from fastrl_lite.commands.places import open_source, scan
from fastrl_lite.data import StepBatch
from fastrl_lite.data.display import size_text
from fastrl_lite.data.schema import MAX_LEAVES, Leaf
from fastrl_lite.interop import episodes


def inspect(
    location: str,  # A directory, a Redis or database URL, a .jsonl, .json or .db file, or minari:NAME/ID-v0
    json: bool = False,  # Print one JSON object
    plot: str | None = None,  # Also draw returns, episode lengths and actions into this image file
) -> None:
    """Show the fields, size and episode statistics of a buffer or a store."""
    with closing(open_source(location)) as source:
        report = _report(source)
        if plot is not None:
            from fastrl_lite.interop import plots

            plots.plot(source, plot)
    print(dumps(report, indent=2) if json else _text(report))


def _report(source: Any) -> dict[str, Any]:
    leaves: dict[Leaf, None] = {}  # a store's rows may differ in their fields

    def noting(batches: Iterator[StepBatch]) -> Iterator[StepBatch]:
        for batch in batches:
            leaves.update(dict.fromkeys(batch._leaves() if len(leaves) < MAX_LEAVES else ()))
            yield batch

    report: dict[str, Any] = {"location": source.location, "capacity": None}
    if isinstance(source, ReplayBuffer):
        leaves = dict.fromkeys(source[:0]._leaves())
        report |= {"rows": len(source), "capacity": source.capacity, "total_added": source.total_added}
        counts = episodes.statistics(source.scan(fields=episodes.FIELDS))
        report = counts | report | {"frames": source.frames, "sampler": repr(source.sampler)}
    else:
        report |= episodes.statistics(noting(scan(source)))
    report = {
        key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in report.items()
    }
    fields = {leaf.name: {"dtype": leaf.dtype, "shape": list(leaf.shape)} for leaf in leaves}
    return report | {"bytes_on_disk": _bytes_on_disk(source.location), "fields": fields}


def _bytes_on_disk(location: str) -> int | None:
    path = Path(location.removeprefix("sqlite:///")).expanduser()
    try:
        return sum(part.stat().st_size for part in (path.iterdir() if path.is_dir() else [path]))
    except OSError:
        return None


def _text(report: dict[str, Any]) -> str:
    lines = {"location": report["location"], "rows": f"{report['rows']:,}"}
    if report["capacity"] is not None:
        lines["rows"] += f" of {report['capacity']:,} ({report['total_added']:,} added in all)"
    if report["bytes_on_disk"] is not None:
        frames = f", frames={report['frames']}" if report.get("frames") else ""
        lines["size"] = f"{size_text(report['bytes_on_disk'])} on disk{frames}"
    lines["episodes"] = "{episodes:,} finished ({terminated:,} terminated, {truncated:,} truncated)".format(**report)
    lines["episodes"] += f", {report['unfinished']:,} unfinished"
    if None not in (report["mean_return"], report["min_return"], report["max_return"]):
        lines["return"] = "mean {mean_return:.2f}, from {min_return:g} to {max_return:g}".format(**report)
    if report["mean_length"] is not None:
        lines["length"] = f"mean {report['mean_length']:.1f}"
    width = max(map(len, report["fields"]), default=0)
    fields = [f"  {name:{width}}  {field['dtype']}{field['shape'] or ''}" for name, field in report["fields"].items()]
    return "\n".join([*(f"{name:10}{text}" for name, text in lines.items()), "fields", *fields])
