"""A cluster's nodes: what they have, and what must hold for all."""

import time
import uuid

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from upath import UPath

from pipeline.errors import UserError, unwrapping_user_errors
from pipeline.storage import remove, write_json
from pipeline.training.kernels import require_supported_cards

SETTLE_SECONDS, CHECK_SECONDS = 5, 60


def alive() -> list[dict[str, float]]:
    """Each node's resources."""
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def resources() -> tuple[list[dict[str, float]], float]:
    """Each node's, and the CPUs that other work holds. Finished tasks take a moment to give theirs back."""
    nodes = alive()
    total, deadline = sum(node.get("CPU", 0) for node in nodes), time.monotonic() + SETTLE_SECONDS
    while (busy := total - ray.available_resources().get("CPU", 0)) > 0 and time.monotonic() < deadline:
        time.sleep(0.05)
    return nodes, max(busy, 0)


def require_shared(logs: UPath, setting: str) -> None:
    """Each node must see a file that this one has just written in `logs`."""
    nodes = [node for node in ray.nodes() if node["Alive"]]
    if len(nodes) < 2:
        return
    token = logs / f".shared-{uuid.uuid4().hex}"
    write_json(token, {})
    try:
        looks = [
            _look.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)).remote(token)
            for node in nodes
        ]
        for node, failure in zip(nodes, ray.get(looks), strict=True):
            if failure:
                raise UserError(
                    f"{setting}={logs.parent} is not shared: on the node {node['NodeManagerAddress']}, {failure}. "
                    "Use object storage, or a volume that every node mounts at the same path."
                )
    finally:
        remove(token)


def require_supported_gpus() -> None:
    """On the nodes that have a free one now. Workers check theirs too."""
    nodes = (node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("GPU"))
    checks = [
        _check_gpu.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)).remote()
        for node in nodes
    ]
    ended, waiting = ray.wait(checks, num_returns=len(checks), timeout=CHECK_SECONDS) if checks else ([], [])
    for check in waiting:
        ray.cancel(check)
    with unwrapping_user_errors():
        ray.get(ended)


@ray.remote(num_cpus=0, num_gpus=0.01)
def _check_gpu() -> None:
    require_supported_cards()


@ray.remote(num_cpus=0)
def _look(token: UPath) -> str | None:
    try:
        return None if token.exists() else "what is written there does not appear"
    except Exception as error:
        return f"reading it fails with {str(error)[:200]!r}"
