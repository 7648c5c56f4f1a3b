"""`feedbench doctor` on a cluster: every node's facts, then trials through the workers that a sweep would use."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import replace

import ray

from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.contracts.record import TrialRecord
from feedbench.actors.contracts.settings import DEFAULT_NODE_TIMEOUT
from feedbench.actors.contracts.trial import TrialSpec
from feedbench.actors.metrics.facts import gather_facts
from feedbench.actors.metrics.versions import versions
from feedbench.actors.runtime.trial_task import SweepContext, run_on_leased_nodes
from feedbench.analysis.health.check import Check
from feedbench.analysis.health.gpu import gpu_checks
from feedbench.analysis.health.node import room_checks, same_versions
from feedbench.analysis.health.trials import ranks_check
from feedbench.analysis.text import count
from feedbench.orchestrator.cluster import capacity, connection, nodes
from feedbench.orchestrator.cluster.node_pool import NodePool
from feedbench.orchestrator.console import say
from feedbench.orchestrator.doctor import trials

_BUSY_SECONDS = 30  # for nodes that are up, but another job's


def cluster_checks(paths: list[str], node_timeout: float | None, stack: ExitStack) -> Iterator[Check]:
    try:
        pool, gpus = _hold_nodes(node_timeout, stack)
    except UsageError as error:
        yield Check("nodes", "fail", "A sweep could not start:", str(error))
        yield from _node_checks(paths)
        yield Check("all_reduce", "skip", "No ranks were started, since no node could be held.")
        return
    held = dict(pool.hardware)
    on_gpu = bool(gpus and next(iter(held.values())).has_cuda)
    model, ranks = trials.GPU_MODEL if on_gpu else None, gpus or 2
    pool.start(ranks, trials.preload(model))
    yield Check("nodes", "pass", f"A sweep can use {count(len(held), 'node')} with {count(gpus, 'GPU')} each.")
    yield from _node_checks(paths)

    say("Starting ranks, and timing a loader of known pace")
    context, threads = SweepContext(pool.broker, pool.reserver, _BUSY_SECONDS), ThreadPoolExecutor(len(held))
    stack.callback(threads.shutdown, wait=False, cancel_futures=True)

    def run_all(specs: dict[str | None, TrialSpec]) -> list[TrialRecord]:
        running = [threads.submit(run_on_leased_nodes, spec, context, node_id) for node_id, spec in specs.items()]
        while wait(running, timeout=1).not_done:
            pool.pass_on_messages()
        return [future.result().record for future in running]

    within = run_all({node: trials.all_reduce_spec(node[:6], ranks, 1, on_gpu) for node in held})
    for hardware, record in zip(held.values(), within, strict=True):
        for check in ranks_check(record, on_gpu, 1, set(hardware.gpu_names)):
            yield replace(check, node=hardware.address)
    if len(held) > 1:
        [across] = run_all({None: trials.all_reduce_spec("network", ranks * len(held), len(held), on_gpu)})
        yield from ranks_check(across, on_gpu, len(held), set())
    else:
        yield Check("network", "skip", "A sweep would use one node.")
    first, hardware = next(iter(held.items()))
    for check in trials.step_checks(lambda spec: run_all({first: spec})[0], model, on_gpu):
        yield replace(check, node=hardware.address)


def _hold_nodes(node_timeout: float | None, stack: ExitStack) -> tuple[NodePool, int]:
    """All of a sweep's kind that are up. An autoscaler is asked for two, which is enough to try the network."""
    offered = capacity.of_cluster()
    least = min(offered.most_nodes, 2) if offered.autoscales else 1
    wanted = max(sum(node.kind == offered.kind for node in nodes.alive()), least)
    pool = NodePool(offered, wanted, [], stack.enter_context(connection.scratch_folder()))
    stack.callback(pool.close)
    pool.gather(least, node_timeout or (DEFAULT_NODE_TIMEOUT if offered.autoscales else _BUSY_SECONDS))
    return pool, offered.gpus


def _node_checks(paths: list[str]) -> Iterator[Check]:
    """Of each node that could get a rank or a task."""
    say("Looking the nodes over")
    asked = {
        node: ray.remote(gather_facts).options(max_retries=0, **nodes.on_node(node.id)).remote(paths, True)
        for node in nodes.alive()
        if node.cpus or node.gpus
    }
    nodes.wait_for(list(asked.values()), "the nodes to answer")
    for node, answer in asked.items():
        try:
            facts = ray.get(answer, timeout=0)
        except ray.exceptions.RayError as error:
            yield Check("node", "fail", "It was not checked:", f"{nodes.failure_on(error)}.", node.address)
            continue
        storage = Check("storage", "pass", "The node sees the data and the results.")
        if facts.unreachable:
            remedy = "Give --data-dir and --output-dir that all nodes share, or set FEEDBENCH_HOME to such a folder."
            storage = Check("storage", "fail", f"The node cannot see {facts.unreachable}.", remedy)
        checks = same_versions(facts.versions, versions()), storage, *room_checks(facts), *gpu_checks(facts, node.gpus)
        yield from (replace(check, node=node.address) for check in checks)
