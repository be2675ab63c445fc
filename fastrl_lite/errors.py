"""The errors of the package."""

__all__ = ["NothingToSample", "StorageError", "StoreClosed"]


class StorageError(Exception):
    """Stored data is damaged, foreign, too new or out of reach."""


class StoreClosed(StorageError):
    """The store has been closed, and has nothing left to read."""


class NothingToSample(ValueError):
    """The buffer holds nothing that its sampler may draw."""
