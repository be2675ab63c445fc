from fastrl_lite.runtime import data_loader

__all__ = ["data_loader"]
