"""torch, and torchdata's DataLoader, which is built as torch's is."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple, Protocol

from feedbench.actors import compat

_private = partial(compat.private, "torch")
Wrapper = Callable[[Callable[..., Any]], Callable[..., Any]]

# For `python -c`. torch.cuda would list no kernels just when it matters, which is when it cannot use the driver.
PRINT_BUILD = """
import json, torch
kernels = torch._C._cuda_getArchFlags() if torch.version.cuda else ""
print(json.dumps([torch.__version__, torch.version.cuda, (kernels or "").split()]))
"""
PRELOAD_FOR_OPTIMISER = "torch._dynamo"


class Iteration(NamedTuple):
    """What a DataLoader's iterator was set up with."""

    dataset: Any
    sampler: Any  # of batches, where it collates
    collates: bool
    is_stream: bool
    persistent: bool
    queued_batches: int
    worker_pids: list[int]


class Listener(Protocol):
    def begins(self, iteration: Iteration) -> None:
        """A pass is first seen."""

    def hands_over(self, dataset: Any, worker: int, number: int, index: Any) -> None:
        """A worker's batch, the pass's `number`th of that worker, with the sampler's choice for it if known."""

    def worker_ends(self, pid: int) -> None: ...

    def failed(self, error: Exception) -> None:
        """In following the iterator. That goes on unless this raises."""


class _Pass:
    def __init__(self, workers: int) -> None:
        self.asked: dict[int, Any] = {}  # indices that are with the workers, by task
        self.makers: dict[int, int] = {}  # by task, where torch does not tell the worker
        self.handed = [0] * workers
        self.told: object = None

    def maker_of_the_last(self, iterator: Any) -> int:
        """Some versions count a task as received before it is processed, and some after."""
        task = iterator._rcvd_idx
        return self.makers.pop(task if task in self.makers and task not in iterator._task_info else task - 1)


@contextmanager
def watching_dataloaders(wrap_fetch: Wrapper, listener: Listener) -> Iterator[None]:
    """Wraps the making of each batch, and tells the listener what the iterators do."""
    this_watch = object()

    def pass_of(iterator: Any, is_new: bool) -> _Pass:
        if is_new or "_feedbench" not in iterator.__dict__:
            iterator._feedbench = _Pass(iterator._num_workers)
        one: _Pass = iterator._feedbench
        if one.told is not this_watch:
            one.told = this_watch
            listener.begins(iteration_of(iterator))
        return one

    def asking(next_index: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def asked(iterator: Any) -> Any:
            index, facts = next_index(iterator), iterator.__dict__
            try:
                if (task := facts.get("_send_idx")) is not None and "_task_info" in facts:
                    one = pass_of(iterator, is_new=not task)
                    if not iterator._dataset_kind:
                        one.asked[task] = index
                elif getattr(facts.get("_feedbench"), "told", None) is not this_watch:
                    pass_of(iterator, is_new=False)
            except Exception as error:
                listener.failed(error)
            return index

        return asked

    def dealing(put_index: Callable[[Any], None]) -> Callable[[Any], None]:
        def dealt(iterator: Any) -> None:
            put_index(iterator)
            try:
                if info := iterator._task_info.get(task := iterator._send_idx - 1):
                    pass_of(iterator, is_new=False).makers[task] = info[0]
            except Exception as error:
                listener.failed(error)

        return dealt

    def noting(process_data: Callable[..., Any]) -> Callable[..., Any]:
        def noted(iterator: Any, data: Any, *rest: Any) -> Any:
            try:
                one, index = pass_of(iterator, is_new=False), None
                worker = rest[0] if rest else one.maker_of_the_last(iterator)
                for task in one.asked:
                    if task not in iterator._task_info:
                        index = one.asked.pop(task)
                        break
                listener.hands_over(iterator._dataset, worker, one.handed[worker], index)
                one.handed[worker] += 1
            except Exception as error:
                listener.failed(error)
            return process_data(iterator, data, *rest)

        return noted

    def ending(mark: Callable[..., Any]) -> Callable[..., Any]:
        def ended(iterator: Any, worker: int, *rest: Any, **named: Any) -> Any:
            listener.worker_ends(iterator._workers[worker].pid)
            return mark(iterator, worker, *rest, **named)

        return ended

    process_data = _private("torch.utils.data.dataloader:_MultiProcessingDataLoaderIter._process_data")
    base = _private("torch.utils.data.dataloader:_BaseDataLoaderIter")
    with ExitStack() as stack:

        def wrap(owner: type, name: str, wrapper: Wrapper) -> None:
            stack.enter_context(compat.replaced("torch", owner, name, wrapper(compat.part_of("torch", owner, name))))

        for name in ("_IterableDatasetFetcher", "_MapDatasetFetcher"):
            wrap(_private(f"torch.utils.data._utils.fetch:{name}"), "fetch", wrap_fetch)
        wrap(base, "_next_index", asking)
        for kind in base.__subclasses__():
            for owner in [kind] if hasattr(kind, "_process_data") else kind.__subclasses__():  # the latter, torchdata's
                for name, wrapper in (("_process_data", noting), ("_mark_worker_as_unavailable", ending)):
                    if name in vars(owner):
                        wrap(owner, name, wrapper)
        if process_data.__code__.co_argcount == 2:  # in an older torch, which a watched script may have
            wrap(_private("torch.utils.data.dataloader:_MultiProcessingDataLoaderIter"), "_try_put_index", dealing)
        yield


def iteration_of(iterator: Any) -> Iteration:
    return Iteration(
        iterator._dataset,
        iterator._index_sampler,
        collates=iterator._auto_collation,
        is_stream=bool(iterator._dataset_kind),
        persistent=bool(iterator._persistent_workers),
        queued_batches=iterator._num_workers * getattr(iterator, "_prefetch_factor", 0),
        worker_pids=[worker.pid for worker in getattr(iterator, "_workers", ()) if hasattr(worker, "pid")],
    )


def tensor_mapper() -> Callable[[Callable[[Any], Any], Any], Any]:
    """A function of a function and a batch, which applies the one to each tensor of the other."""
    return partial(_private("torch.utils._pytree:tree_map_only"), _private("torch:Tensor"))


def new_shared_storage(size: int) -> Any:
    return _private("torch:UntypedStorage._new_shared")(size)


def resizer() -> Callable[..., Any]:
    """What interpolate() calls for an antialiased resize. Unlike that, it takes an `out`."""
    return _private("torch:ops.aten._upsample_bilinear2d_aa.out")


@contextmanager
def wrapping_iter(wrapper: Wrapper) -> Iterator[None]:
    """Of each DataLoader that makes its iterator itself. The others yield from one of those."""
    kinds = [_private("torch.utils.data:DataLoader")]
    kinds += [each for each in kinds[0].__subclasses__() if each.__module__.startswith("torchdata.")]
    with ExitStack() as stack:
        for kind in kinds:
            stack.enter_context(compat.replaced("torch", kind, "__iter__", wrapper(kind.__iter__)))
        yield


def index_sampler(loader: Any) -> Any:
    return compat.part_of("torch", loader, "_index_sampler")


def has_cuda_context(device: int) -> bool:
    return _private("torch:_C._cuda_hasPrimaryContext")(device)
