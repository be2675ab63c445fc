"""Pipelines and stores on Ray, which is imported only when one of them is built."""

from fastrl_lite.distributed.collector import RayCollector

__all__ = ["RayCollector"]
