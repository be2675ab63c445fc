"""Queues of batches, for threads and for asyncio."""
