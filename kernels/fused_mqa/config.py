"""What a caller may ask of a kernel, and what a call resolves to."""

from dataclasses import dataclass, replace
from typing import Any

PATHS = ("hopper", "portable")
# The Triton releases, as (major, minor), under which the kernels have run on a GPU.
TRITON_RUN_ON_GPU = ((3, 6), (3, 8), (3, 9))


class UnsupportedError(ValueError):
    """The input is valid, but the chosen path or configuration cannot run it."""


@dataclass(frozen=True)
class KernelConfig:
    """Kernel settings. A field left at None is chosen from the shapes and the GPU."""

    block_q: int | None = None
    """Query rows in a tile. With `pack_gqa`, a row is one head of one token."""
    block_k: int | None = None
    """Keys in a block."""
    prefetch: int | None = None
    """K/V blocks that shared memory holds at once."""
    num_warpgroups: int | None = None
    """Groups of four warps that compute a tile."""
    pingpong: bool | None = None
    """Warpgroups take turns on the tensor cores."""
    persistent: bool | None = None
    """One thread block per SM works through all tiles."""
    pack_gqa: bool | None = None
    """Query heads that share a KV head share a tile."""
    path: str | None = None
    """`hopper` or `portable`."""
    block_v: int | None = None
    """Values in a block, where that is not `block_k`."""

    def __post_init__(self) -> None:
        for name in ("block_q", "block_k", "prefetch", "num_warpgroups", "block_v"):
            value = getattr(self, name)
            if value is not None and (type(value) is not int or value < 1):
                raise ValueError(f"KernelConfig.{name} must be a positive integer, not {value!r}")
        for name in ("pingpong", "persistent", "pack_gqa"):
            value = getattr(self, name)
            if value is not None and type(value) is not bool:
                raise ValueError(f"KernelConfig.{name} must be True or False, not {value!r}")
        if self.path is not None and self.path not in PATHS:
            raise ValueError(f"KernelConfig.path must be 'hopper' or 'portable', not {self.path!r}")

    def given(self) -> dict[str, int | bool | str]:
        """The fields that are set."""
        return {name: value for name, value in vars(self).items() if value is not None}


def padded_dim(head_dim: int) -> int:
    """The width of the tiles that hold a head: 64, 128, 256 or 512."""
    return max(64, 1 << (head_dim - 1).bit_length())


def encode_config(config: KernelConfig | None) -> list[int]:
    """As integers, which an operator can take; -1 stands for None."""
    if config is None:
        return []
    sizes = config.block_q, config.block_k, config.prefetch, config.num_warpgroups
    path = None if config.path is None else PATHS.index(config.path)
    switches = config.pingpong, config.persistent, config.pack_gqa
    return [-1 if x is None else int(x) for x in (*sizes, *switches, path, config.block_v)]


def decode_config(numbers: list[int]) -> KernelConfig | None:
    if not numbers:
        return None
    kinds: list[Any] = [*[int] * 4, *[bool] * 3, PATHS.__getitem__, int]
    return KernelConfig(*(None if x < 0 else kind(x) for kind, x in zip(kinds, numbers, strict=True)))


@dataclass(frozen=True)
class Plan:
    """The path (`hopper`, `portable` or `reference`) and the settings that a call takes."""

    path: str
    config: KernelConfig
    details: tuple[tuple[str, int | bool | str], ...] = ()
    """Choices that are no `KernelConfig` field, as (name, value) pairs."""
    key: str = ""
    """What the call is looked up by in a tuning table."""

    def describe(self) -> str:
        settings = [*replace(self.config, path=None).given().items(), *self.details]
        return " ".join(f"{name}={value}" for name, value in settings)
