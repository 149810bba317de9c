import gc
import os
import socket
from pathlib import Path

import pytest
import ray
from ray.cluster_utils import Cluster

ONLY_LOOPBACK = {name for _, name in socket.if_nameindex()} <= {"lo"}


@pytest.fixture(scope="package")
def cluster(tmp_path_factory):
    """A running Ray with two CPUs, which searches find through `RAY_ADDRESS`.

    Unless its home holds a bootstrap file, Ray asks cloud metadata addresses where it runs. A
    second node looks a name up, so there is one only where nothing but loopback can be reached.
    """
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("cluster_name: local\n")
    # Each worker imports the hosts, and would spend a third of that collecting garbage.
    (home / "sitecustomize.py").write_text(f"import gc\ngc.set_threshold{gc.get_threshold()}\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        patch.setenv("RAY_worker_niceness", "0")  # or other tests would starve the trials
        patch.setenv("PYTHONPATH", os.pathsep.join(map(str, [Path(__file__).parents[2], home])))
        patch.setattr("ray.train.constants.DEFAULT_STORAGE_PATH", str(home / "results"))
        size = {"object_store_memory": 2**27, "include_dashboard": False}
        nodes = Cluster() if ONLY_LOOPBACK else None
        if nodes:
            for _ in range(2):
                nodes.add_node(num_cpus=1, **size)
        address = nodes.address if nodes else ray.init(num_cpus=2, **size)["gcs_address"]
        patch.setenv("RAY_ADDRESS", address)
        yield
        ray.shutdown()
        if nodes:
            nodes.shutdown()
