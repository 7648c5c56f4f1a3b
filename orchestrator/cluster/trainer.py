"""One node's Ray Train worker group."""

from typing import Any

from ray.train import FailureConfig, RunConfig, ScalingConfig

from feedbench.actors.compat import ray as ray_compat
from feedbench.actors.runtime import train_worker
from feedbench.orchestrator.cluster import connection
from feedbench.orchestrator.cluster.nodes import Node


def fit(node: Node, workers: int, config: dict[str, Any], name: str, scratch: str) -> None:
    """Returns when the workers have been sent home.

    TorchTrainer would only add a process group among the workers, which their children could not use.
    """
    needless = {"DatasetsCallback"}  # it starts an actor to deal out data sets, and the trainer is given none
    # Without a dashboard to ask, the cleaner takes 12 s to stop, and an embedded Ray leaves it nothing to clean.
    if connection.is_embedded():
        needless.add("PlacementGroupCleanerCallback")
    ray_compat.trainer_without(needless)(
        train_worker.serve,
        train_loop_config=config,
        backend_config=train_worker.SharedGpusConfig(),
        scaling_config=ScalingConfig(
            num_workers=workers,
            use_gpu=bool(node.gpus),
            resources_per_worker={"CPU": 0, "GPU": 1} if node.gpus else {"CPU": 0, "memory": 1 << 20},
            label_selector={"ray.io/node-id": node.id},
        ),
        run_config=RunConfig(
            name=name,
            storage_path=scratch,  # no checkpoint is saved, so the nodes need not share it
            failure_config=FailureConfig(max_failures=0, controller_failure_limit=0),
        ),
    ).fit()
