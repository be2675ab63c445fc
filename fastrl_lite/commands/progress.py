"""How a command shows that it is getting on."""

from tqdm import tqdm


def progress_bar(total: int | None, stage: str | None = None) -> tqdm:
    """Shown only on a terminal. That of a `stage` before the main work goes away again."""
    return tqdm(total=total, desc=stage, leave=stage is None, unit="row", unit_scale=True, disable=None)
