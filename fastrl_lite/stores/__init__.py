"""Stores hand experience on: through a file, a database or a queue."""

from fastrl_lite.locations import is_database_url, is_json_file
from fastrl_lite.stores.base import Storage
from fastrl_lite.stores.file import FileStorage
from fastrl_lite.stores.parquet import ParquetStorage
from fastrl_lite.stores.priority import LinearDecayPriority, LinearDecayUseCountControlPriority, PriorityFunction
from fastrl_lite.stores.queue_storage import QueueStorage
from fastrl_lite.stores.queues import AsyncPriorityQueue, AsyncQueue, QueueBuffer
from fastrl_lite.stores.sql import SQLExperienceStorage, SQLStorage, SQLTaskStorage

__all__ = [
    "AsyncPriorityQueue",
    "AsyncQueue",
    "FileStorage",
    "LinearDecayPriority",
    "LinearDecayUseCountControlPriority",
    "ParquetStorage",
    "PriorityFunction",
    "QueueBuffer",
    "QueueStorage",
    "SQLExperienceStorage",
    "SQLStorage",
    "SQLTaskStorage",
    "Storage",
    "is_database_url",
    "is_json_file",
]
