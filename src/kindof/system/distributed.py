"""Ranks and collective operations under `torchrun`. A single process does not import PyTorch here.

Every rank must call the collective operations in the same order.
"""

import atexit
import os
import sys
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from functools import cache
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeVar

from kindof.errors import KindofError
from kindof.system.concurrency import map_threaded

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")
R = TypeVar("R")

_TIMEOUT = timedelta(days=1)  # other ranks wait while rank 0 runs alone; torchrun detects crashes
_ITEMS_PER_RANK = 4  # per collective call, so that one slow item rarely blocks the other ranks


def get_world_size() -> int:
    """Return the process count, which is 1 unless a launcher has set `LOCAL_RANK`."""
    return int(os.environ.get("WORLD_SIZE", 1)) if "LOCAL_RANK" in os.environ else 1


def get_rank() -> int:
    """Return the global rank of this process."""
    return int(os.environ["RANK"]) if get_world_size() > 1 else 0


def get_local_rank() -> int:
    """Return the rank of this process within its node."""
    return int(os.environ["LOCAL_RANK"]) if get_world_size() > 1 else 0


def get_local_world_size() -> int:
    """Return the process count on this node."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if get_world_size() > 1 else 1


def is_main_process() -> bool:
    """Return whether this process is rank 0, which writes the shared files."""
    return get_rank() == 0


@cache
def init_process_group() -> Any:
    """Initialize the process group if needed, and return the `torch.distributed` module."""
    import torch
    from torch import distributed

    if not distributed.is_initialized():
        use_nccl = torch.cuda.is_available() and distributed.is_nccl_available()
        store, _, _ = next(distributed.rendezvous("env://", timeout=_TIMEOUT))
        distributed.init_process_group(
            "cpu:gloo,cuda:nccl" if use_nccl else "gloo",
            timeout=_TIMEOUT,
            world_size=get_world_size(),
            rank=get_rank(),
            store=distributed.PrefixStore(_negotiate_store_prefix(store), store),
        )
        atexit.register(_destroy_process_group, distributed)
    return distributed


def _destroy_process_group(distributed: Any) -> None:
    """Destroy the process group, except after an uncaught exception, when that could deadlock."""
    if not hasattr(sys, "last_value"):
        distributed.destroy_process_group()


def _negotiate_store_prefix(store: Any) -> str:
    """Return a key prefix for `store` that all current ranks share and no previous attempt used.

    torchrun's store outlives a restart, with stale addresses in it, and its restart count differs by node.
    """
    token_keys = [f"kindof/token/{rank}" for rank in range(get_world_size())]
    prefix_keys = [f"kindof/prefix/{rank}" for rank in range(get_world_size())]
    store.set(token_keys[get_rank()], uuid.uuid4().hex)
    while True:
        prefix = uuid.uuid5(uuid.NAMESPACE_OID, repr(store.multi_get(token_keys))).hex
        store.set(prefix_keys[get_rank()], prefix)
        if set(store.multi_get(prefix_keys)) == {prefix.encode()}:
            return prefix
        time.sleep(0.05)


def gather_results(function: Callable[[], R]) -> list[R]:
    """Return `function()` of every rank. A `KindofError` or `OSError` on one rank is raised on all."""
    if get_world_size() == 1:
        return [function()]
    results: list[Any] = [None] * get_world_size()
    init_process_group().all_gather_object(results, _capture_result(function))
    return _raise_first_error(results)


def run_on_main_process(function: Callable[[], R]) -> R:
    """Call `function` on rank 0, and broadcast its result, `KindofError` or `OSError` to every rank."""
    if get_world_size() == 1:
        return function()
    distributed = init_process_group()
    results = [_capture_result(function) if is_main_process() else None]
    distributed.broadcast_object_list(results, src=0)
    return _raise_first_error(results)[0]


def _capture_result(function: Callable[[], object]) -> object:
    try:
        return function()
    except (KindofError, OSError) as error:
        return error


def _raise_first_error(results: list[Any]) -> list[Any]:
    for result in results:
        if isinstance(result, KindofError | OSError):
            raise result
    return results


def get_shard_slice() -> slice:
    """Return the slice that selects this rank's shard of a sequence."""
    return slice(get_rank(), None, get_world_size())


def map_distributed(function: Callable[[T], R], items: Iterable[T], thread_count: int = 1) -> Iterator[R]:
    """Yield `function(item)` in order on every rank. Each item is processed by one rank only."""
    world_size = get_world_size()
    if world_size == 1:
        yield from map_threaded(function, items, thread_count)
        return
    iterator = iter(items)
    while chunk := list(islice(iterator, _ITEMS_PER_RANK * world_size)):
        shards = gather_results(lambda: list(map_threaded(function, chunk[get_shard_slice()], thread_count)))
        yield from (shards[index % world_size][index // world_size] for index in range(len(chunk)))


def all_reduce_mean(values: "Tensor") -> "Tensor":
    """Average `values` over the ranks, so that a loss normalized by them is independent of sharding."""
    if get_world_size() == 1:
        return values
    total = values.detach().float().clone()
    init_process_group().all_reduce(total)
    return total / get_world_size()
