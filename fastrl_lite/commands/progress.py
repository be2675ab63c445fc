"""How a command shows that it is getting on."""

from tqdm import tqdm


def progress_bar(total: int | None) -> tqdm:
    return tqdm(total=total, unit="row", unit_scale=True, disable=None)  # shown only on a terminal
