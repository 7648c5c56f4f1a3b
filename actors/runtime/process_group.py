"""A rank's place among the others: its device, its process group, and the little that ranks tell each other."""

import logging
import os
import socket
import sys
import tempfile
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import cloudpickle
import psutil
import torch
import torch.distributed as dist

from feedbench.actors.runtime.messages import Start

_PATIENCE = timedelta(days=7)  # the runner decides when a trial has stalled, and knows which rank to blame


def _interface(address: str) -> str | None:
    wanted = "127.0.0.1" if address.startswith("127.") else address
    return next((name for name, own in psutil.net_if_addrs().items() if wanted in [a.address for a in own]), None)


def join_group(start: Start) -> tuple[torch.device, "Peers"]:
    """Set what torchrun would, since libraries read it, and join. NCCL carries tensors on a GPU, gloo all others."""
    placement, ranks = start.placement, start.spec.cell.ranks
    host, port = start.meeting_point or ("127.0.0.1", 0)
    place = {"RANK": start.rank, "WORLD_SIZE": ranks, "LOCAL_RANK": placement.local_rank, "NODE_RANK": placement.node}
    place |= {"LOCAL_WORLD_SIZE": placement.local_ranks, "GROUP_RANK": placement.node, "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in place.items()}, MASTER_ADDR=host)

    device = torch.device("cpu")
    if start.spec.use_gpu:
        device = torch.device("cuda", placement.local_rank)
        torch.cuda.set_device(device)
    if interface := _interface(placement.address if start.meeting_point else "127.0.0.1"):
        os.environ.setdefault(
            "GLOO_SOCKET_IFNAME", interface
        )  # or gloo looks up the host's name, which may be loopback
    store: dist.Store
    if start.meeting_point:
        listener = (
            None if start.rank else socket.create_server((host, port)).detach()
        )  # torch's would take all addresses
        store = dist.TCPStore(host, port, ranks, not start.rank, _PATIENCE, master_listen_fd=listener)
    else:
        store = dist.FileStore(f"{tempfile.gettempdir()}/ranks", ranks)
        store.set_timeout(_PATIENCE)
    backend = "cpu:gloo,cuda:nccl" if start.spec.use_gpu else "gloo"
    dist.init_process_group(backend, store=store, rank=start.rank, world_size=ranks, timeout=_PATIENCE)
    return device, Peers(store)


class Peers:
    """Our own channel between the ranks, so that what we send never mingles with a loader's or DDP's collectives."""

    def __init__(self, store: dist.Store) -> None:
        self._store, self._has_arrived = store, False
        self.count = dist.get_world_size()
        self._group: Any = dist.new_group(backend="gloo", timeout=_PATIENCE) if self.count > 1 else None
        self._value = torch.zeros(1, dtype=torch.float64)

    def meet(self, value: float = 0) -> float:
        """Wait for every rank. Returns the largest of the values that they bring."""
        if not self._group:
            return value
        dist.all_reduce(self._value.fill_(value), dist.ReduceOp.MAX, self._group)
        return self._value.item()

    def arrive(self) -> bool:
        """Say that this rank is done, and do not wait. Returns whether all have said so."""
        arrived, self._has_arrived = self._store.add("feedbench-arrived", int(not self._has_arrived)), True
        return arrived >= self.count


def share(make: Callable[[], Any]) -> Any:
    """Call `make` on rank 0, and return its result on every rank."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return make()
    first = dist.get_rank() == 0
    value = make() if first else None
    parcel: list[Any] = [cloudpickle.dumps(value) if first else None, _ray_address()]
    dist.broadcast_object_list(parcel)
    if parcel[1] and not _ray_address():  # Ray's handles can only be opened in a process that has joined the cluster
        import ray

        ray.init(parcel[1], log_to_driver=False, logging_level=logging.ERROR)
    return value if first else cloudpickle.loads(parcel[0])


def _ray_address() -> str | None:
    ray = sys.modules.get("ray")
    return ray.get_runtime_context().gcs_address if ray and ray.is_initialized() else None
