"""Stores hand experience on: through a file, a database or a queue."""

from fastrl_lite.locations import is_database_url, is_json_file
from fastrl_lite.stores.base import Storage
from fastrl_lite.stores.jsonl.storage import FileStorage
from fastrl_lite.stores.parquet.storage import ParquetStorage
from fastrl_lite.stores.queues.async_queues import AsyncPriorityQueue, AsyncQueue, QueueBuffer
from fastrl_lite.stores.queues.priority import LinearDecayPriority, LinearDecayUseCountControlPriority, PriorityFunction
from fastrl_lite.stores.queues.storage import QueueStorage
from fastrl_lite.stores.sql.storage import SQLExperienceStorage, SQLStorage, SQLTaskStorage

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
