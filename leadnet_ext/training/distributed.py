"""What training needs of ``torch.distributed``. Each function also serves a single process."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


def _active() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    return dist.get_rank() if _active() else 0


def world_size() -> int:
    return dist.get_world_size() if _active() else 1


def select_device(name: str | torch.device = "auto") -> torch.device:
    """``"auto"`` is CUDA where there is one. Under ``torchrun``, each rank takes its own GPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        raise ValueError(f"device must be auto, cpu, cuda or cuda:N, got {name!r}") from None
    if device.type != "cuda":
        return device
    index = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
    if index >= torch.cuda.device_count():
        raise ValueError(
            f"device cuda:{index} is not available: torch sees {torch.cuda.device_count()} GPUs"
        )
    return torch.device("cuda", index)


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    """Join the other ranks if ``torchrun`` started this process and the caller has not."""
    if _active() or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield
    finally:
        dist.destroy_process_group()


def on_rank_zero(function: Callable[[], T]) -> T:
    """Call ``function`` on rank 0 alone; every rank returns its result or raises its error.

    Only rank 0 touches the run folder, so machines need no shared file system for it.
    """
    if world_size() == 1:
        return function()
    outcome: list[Any] = [None, None]
    if rank() == 0:
        try:
            outcome[0] = function()
        except (ValueError, OSError) as error:
            outcome[1] = error
    dist.broadcast_object_list(outcome)
    if outcome[1] is not None:
        raise outcome[1]
    return outcome[0]


def mean_over_ranks(value: torch.Tensor) -> torch.Tensor:
    total = value.detach().clone()
    if world_size() > 1:
        dist.all_reduce(total)
        total /= world_size()
    return total


def share(total: int, what: str) -> range:
    """This rank's part of a batch of ``total`` items."""
    if total < world_size():
        raise ValueError(f"{what} is {total}, too few for {world_size()} ranks: raise it")
    return range(total * rank() // world_size(), total * (rank() + 1) // world_size())
