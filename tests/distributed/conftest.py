"""One cluster of two nodes for every test here. It is started only under tools/offline."""

import importlib.util
import os
from pathlib import Path

import pytest
from servers import unavailable

TESTS = Path(__file__).resolve().parent.parent


@pytest.fixture(scope="module")
def cluster(offline):
    """The driver's node has the resource `near`, and the other `far`."""
    if importlib.util.find_spec("ray") is None:
        unavailable("ray is not installed")
    import ray
    from ray.cluster_utils import Cluster

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(TESTS), prepend=os.pathsep)  # for toy_envs
        head = {"num_cpus": 2, "resources": {"near": 100}, "include_dashboard": False, "object_store_memory": 10**8}
        cluster = Cluster(initialize_head=True, head_node_args=head)
        try:
            ray.init(address=cluster.address, log_to_driver=False)
            cluster.add_node(num_cpus=2, resources={"far": 100}, object_store_memory=10**8)
            yield cluster
        finally:
            ray.shutdown()  # or later tests would fork a process that is full of Ray's threads
            cluster.shutdown()
