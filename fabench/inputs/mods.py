"""A case's own mask and scores: FlexAttention's `mask_mod` and `score_mod`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fabench.functions import Function, Parameters, load_function
from fabench.inputs.work import Lengths
from fabench.refusals import Misnamed, Unavailable, Unsupported
from fabench.suite import Case

_SIZES = {"q_len", "kv_len", "heads"}
_SIGNATURES = {"mask": ("b", "h", "q_idx", "kv_idx"), "score": ("score", "b", "h", "q_idx", "kv_idx")}


class Mod:
    """`kind` is `mask` or `score`. The function's last four arguments are the indices of a pair of query and key."""

    def __init__(self, kind: str, function: Function, name: str) -> None:
        self.name = name
        self._kind = kind
        self._function = function
        parameters = Parameters(function, len(_SIGNATURES[kind]))
        self._sizes = sorted(parameters.named & _SIZES)
        if others := sorted(parameters.required - _SIZES):
            expected = f"({', '.join(_SIGNATURES[kind])}), and may add q_len, kv_len and heads"
            raise Misnamed(f"the {kind} {name} requires {others[0]}; a {kind} takes {expected}")

    def __call__(self, *arguments: Tensor, lengths: Lengths, heads: int) -> Tensor:
        """For one sequence, over indices that broadcast against each other. The result has as many dimensions."""
        try:
            result = torch.as_tensor(self.bound([lengths], heads, arguments[-1].device)(*arguments))
            shape = torch.broadcast_shapes(*(x.shape for x in arguments))
            result.expand(shape)
        except Exception as error:
            raise Unsupported(f"the {self._kind} {self.name} raised {type(error).__name__}: {error}") from None
        if (result.dtype == torch.bool) != (self._kind == "mask"):
            wanted = "true or false" if self._kind == "mask" else "a score"
            raise Unsupported(f"the {self._kind} {self.name} returns {result.dtype}, not {wanted}")
        return result.to(arguments[-1].device)[(None,) * (len(shape) - result.ndim)]

    def bound(self, lengths: Sequence[Lengths], heads: int, device: torch.device) -> Function:
        """With exactly FlexAttention's arguments. A length that differs between the sequences is looked up by `b`."""
        function, same, tables = self._function, dict[str, int](), dict[str, Tensor]()
        columns = {"q_len": [each.q for each in lengths], "kv_len": [each.kv for each in lengths], "heads": [heads]}
        for name in self._sizes:
            if len(set(columns[name])) == 1:
                same[name] = columns[name][0]
            else:
                tables[name] = torch.tensor(columns[name], device=device)

        def mask_mod(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Any:
            return function(b, h, q_idx, kv_idx, **same, **{name: table[b] for name, table in tables.items()})

        def score_mod(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Any:
            return function(score, b, h, q_idx, kv_idx, **same, **{name: table[b] for name, table in tables.items()})

        return function if not self._sizes else mask_mod if self._kind == "mask" else score_mod


@dataclass(frozen=True)
class Mods:
    mask: Mod | None = None
    score: Mod | None = None

    def __bool__(self) -> bool:
        return bool(self.mask or self.score)


def load_mods(case: Case, home: Path) -> Mods:
    """`home` is the folder from which the case names its files."""
    mods = {}
    for kind, name in (("mask", case.mask), ("score", case.score)):
        try:
            mods[kind] = Mod(kind, load_function(name, home), name) if name else None
        except Unavailable:
            raise
        except Exception as error:
            raise Misnamed(f"loading the {kind} {name} raised {type(error).__name__}: {error}") from None
    return Mods(**mods)
