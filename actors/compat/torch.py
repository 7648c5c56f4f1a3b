"""torch, and torchdata's DataLoader, which is built as torch's is."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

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


@contextmanager
def watching_dataloaders(wrap_fetch: Wrapper, on_batch: Callable[[Any, int, int], None]) -> Iterator[None]:
    """Wraps the making of each batch. `on_batch(dataset, workers, worker)` is told of each that a worker hands over."""

    def noting(process_data: Callable[..., Any]) -> Callable[..., Any]:
        def noted(iterator: Any, data: Any, worker: int, *rest: Any) -> Any:
            on_batch(iterator._dataset, iterator._num_workers, worker)
            return process_data(iterator, data, worker, *rest)

        return noted

    _private("torch.utils.data.dataloader:_MultiProcessingDataLoaderIter._process_data")
    with ExitStack() as stack:
        for name in ("_IterableDatasetFetcher", "_MapDatasetFetcher"):
            fetcher = _private(f"torch.utils.data._utils.fetch:{name}")
            stack.enter_context(compat.replaced("torch", fetcher, "fetch", wrap_fetch(fetcher.fetch)))
        for kind in _private("torch.utils.data.dataloader:_BaseDataLoaderIter").__subclasses__():
            for owner in [kind] if hasattr(kind, "_process_data") else kind.__subclasses__():  # the latter, torchdata's
                if method := vars(owner).get("_process_data"):
                    stack.enter_context(compat.replaced("torch", owner, "_process_data", noting(method)))
        yield


def tensor_mapper() -> Callable[[Callable[[Any], Any], Any], Any]:
    """A function of a function and a batch, which applies the one to each tensor of the other."""
    return partial(_private("torch.utils._pytree:tree_map_only"), _private("torch:Tensor"))


def new_shared_storage(size: int) -> Any:
    return _private("torch:UntypedStorage._new_shared")(size)


def resizer() -> Callable[..., Any]:
    """What interpolate() calls for an antialiased resize. Unlike that, it takes an `out`."""
    return _private("torch:ops.aten._upsample_bilinear2d_aa.out")
