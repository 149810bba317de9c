"""What share of a Ray cluster each trial gets."""

import math
import re
from typing import NamedTuple

import ray

type Node = dict[str, float]

_MOST_THREADS = 4  # networks this small gain little from more
_LEAST_GPU_SHARE = 0.25
_APPLE = re.compile(r"accelerator_type:(Apple.?)?M\d(?!\d)")  # an M60 is NVIDIA's


class Share(NamedTuple):
    """What one trial reserves.

    Args:
        cpu: CPUs.
        gpu: GPUs, or a part of one.
    """

    cpu: float
    gpu: float

    def at_once(self, nodes: list[Node]) -> int:
        """How many trials fit.

        Args:
            nodes: The resources of each machine.
        """
        needs = [(kind, need) for kind, need in (("CPU", self.cpu), ("GPU", self.gpu)) if need]
        return sum(
            min((int(node.get(kind, 0) / need + 1e-6) for kind, need in needs), default=1)
            for node in nodes
        )


def _filling(nodes: list[Node], trials: int, gpu: float) -> Share:
    """With the most threads that leave room for those trials, or for as many as one does."""
    most = min(trials, Share(1, gpu).at_once(nodes))
    smallest = min((node["CPU"] for node in nodes if node.get("CPU")), default=1)
    shares = (Share(cpu, gpu) for cpu in range(min(_MOST_THREADS, int(smallest)), 1, -1))
    return next((share for share in shares if share.at_once(nodes) >= most), Share(1, gpu))


def share_of(nodes: list[Node], trials: int) -> Share:
    """GPUs are used unless that would more than halve the trials that run at once.

    The scans have no kernels for Apple's, which Ray counts too.

    Args:
        nodes: The resources of each machine.
        trials: The most that could run at once.
    """
    on_cpus = _filling(nodes, trials, 0)
    with_gpus = [node for node in nodes if node.get("GPU") and not any(map(_APPLE.match, node))]
    if not with_gpus:
        return on_cpus
    gpu = max(_LEAST_GPU_SHARE, 1 / math.ceil(trials / sum(node["GPU"] for node in with_gpus)))
    on_gpus = _filling(with_gpus, trials, gpu)
    is_enough = 2 * on_gpus.at_once(with_gpus) >= min(trials, on_cpus.at_once(nodes))
    return on_gpus if is_enough else on_cpus


def cluster_nodes(trials: int) -> list[Node]:
    """The nodes that an autoscaler may start, up to one of a kind for each trial, or else all.

    Args:
        trials: The most that could run at once.
    """
    from ray._private.state import state  # no public call tells what a cluster can grow to

    if not ray.is_initialized():
        ray.init()  # joins the cluster at RAY_ADDRESS, if that is set
    groups = getattr(state.get_cluster_config(), "node_group_configs", ())
    possible = [
        dict(group.resources)
        for group in groups
        for _ in range(trials if group.max_count < 0 else min(trials, group.max_count))
    ]
    alive = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return max(alive, possible, key=lambda nodes: sum(node.get("CPU", 0) for node in nodes))
