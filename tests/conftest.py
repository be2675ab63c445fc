import torch

pytest_plugins = ["servers", "postgres_server"]

torch.set_num_threads(1)
