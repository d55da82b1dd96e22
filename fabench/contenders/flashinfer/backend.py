"""What FlashInfer's backends share: their interface, the workspace, and a cache as pages."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fabench.inputs.layout import Inputs
from fabench.measure.replay import Call
from fabench.suite import Case

_WORKSPACE_BYTES = 2**29
_PAGE_SIZE = 16


@dataclass
class Library:
    """FlashInfer on one device."""

    module: ModuleType
    device: torch.device

    @cached_property
    def is_hopper(self) -> bool:
        return torch.cuda.get_device_capability(self.device)[0] == 9

    @cached_property
    def workspace(self) -> Tensor:
        return torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=self.device)


class Backend(ABC):
    """Its calls may give the output in any shape that can be viewed as q's."""

    def __init__(self, library: Library) -> None:
        self._library = library

    @abstractmethod
    def lack(self, case: Case) -> str | None:
        """What the case needs that it does not take, if anything."""

    def is_worth_trying(self, case: Case) -> bool:
        """Of a case that it takes: whether it might be the fastest."""
        return True

    def planner(self, operands: Inputs) -> Call | None:
        """As `Contender.planner`. Its result is the `plan` of the next two."""
        return None

    @abstractmethod
    def bind(self, operands: Inputs, plan: dict[str, Any]) -> Call: ...

    @abstractmethod
    def bind_with_lse(self, operands: Inputs, plan: dict[str, Any]) -> Call:
        """The LSE is `[tokens, heads]`, in base 2."""


def first_needed(features: dict[str, Any]) -> str | None:
    return next((name for name, is_needed in features.items() if is_needed), None)


def planning(plan: Call, run: Callable[..., Any]) -> Call:
    """A planner from a wrapper's two methods."""

    def planned() -> dict[str, Any]:
        plan()
        return {"run": run}

    return planned


def pages_of(operands: Inputs, largest: int = _PAGE_SIZE) -> tuple[Tensor, Tensor]:
    """FlashInfer splits keys among the SMs only between pages, so a contiguous cache is viewed as many."""
    k, v = operands.k, operands.v
    size = math.gcd(k.shape[1], largest)
    if operands.case.page_size or any(len(x) > 1 and x.stride(0) != x.shape[1] * x.stride(1) for x in (k, v)):
        return k, v
    return k.view(-1, size, *k.shape[2:]), v.view(-1, size, *v.shape[2:])


def table_of(operands: Inputs, pool: Tensor) -> Tensor:
    """The page table for a pool from `pages_of`."""
    if (table := operands.layout.get("page_table")) is not None:
        return table
    return torch.arange(len(pool), dtype=torch.int32, device=pool.device).view(operands.case.batch, -1)


class Paging(NamedTuple):
    """A batch as the wrappers' plans take it."""

    rows: Tensor  # where each sequence's queries start
    offsets: Tensor  # where its pages start in `indices`
    indices: Tensor
    lengths: Tensor
    page_size: int

    @classmethod
    def of(cls, operands: Inputs) -> "Paging":
        pool, keys = pages_of(operands)[0], [each.kv for each in operands.lengths]
        pages = [math.ceil(length / pool.shape[1]) for length in keys]
        indices = torch.cat([row[:count] for row, count in zip(table_of(operands, pool), pages, strict=True)])
        rows = on_host(start.q for start in operands.starts)
        return cls(rows, on_host(accumulate(pages, initial=0)), indices, on_host(keys), pool.shape[1])

    @property
    def with_last_page_lengths(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.offsets, self.indices, (self.lengths - 1) % self.page_size + 1


def needs_mask(case: Case) -> bool:
    """A single query sees every key of a cache, and the kernel with no mask is faster."""
    return case.causal and case.q_len > 1


def on_host(values: Iterable[int]) -> Tensor:
    """Where a plan reads them, so that it need not wait for the GPU."""
    return torch.tensor(list(values), dtype=torch.int32)
