import torch

pytest_plugins = ["servers"]

torch.set_num_threads(1)
