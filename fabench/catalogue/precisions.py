"""What a kernel may compute in, and what that allows its error to be."""

from dataclasses import dataclass
from typing import Literal

# e4m3 and int8 have one scale for each head. A cache's codes have one for each token of each head.
Rounding = Literal["none", "e4m3", "int8", "8-bit codes", "4-bit codes"]
_BITS = {"8-bit codes": 8, "4-bit codes": 4}


@dataclass(frozen=True)
class Precision:
    name: str
    eps: float  # the gap between 1 and the next number
    # No bound on a row's relative error is wider. A row of zeros is off by 1, and another head's row by about 1.4.
    ceiling: float
    # Of a whole model's logits, against the baseline's. Random weights amplify rounding: on Llama-3-8B's shape, right
    # kernels differ by up to 0.05 in 16 bits and 0.34 in FP8. Logits that have nothing in common differ by 1.41.
    logit_tolerance: float
    operands: tuple[Rounding, Rounding, Rounding] = ("none", "none", "none")  # of Q, K and V

    @property
    def rounds_operands(self) -> bool:
        return set(self.operands) != {"none"}

    @property
    def code_bits(self) -> tuple[int, ...]:
        """Of a key's code and of a value's, if this is an integer format of a cache."""
        return tuple(_BITS[each] for each in self.operands if each in _BITS)


PRECISIONS = {
    precision.name: precision
    for precision in (
        Precision("fp16", 2**-10, 0.5, 0.25),
        Precision("bf16", 2**-7, 0.5, 0.25),
        Precision("fp8", 2**-3, 0.5, 0.75, ("e4m3", "e4m3", "e4m3")),
        Precision("qk8", 2**-6, 0.25, 0.75, ("int8", "int8", "none")),
        Precision("int8", 2**-7, 0.25, 0.75, ("none", "8-bit codes", "8-bit codes")),
        Precision("k8v4", 2**-4, 0.35, 1.0, ("none", "8-bit codes", "4-bit codes")),
        Precision("int4", 2**-3, 0.75, 1.0, ("none", "4-bit codes", "4-bit codes")),
    )
}


def coarser(precision: str, dtype: str) -> Precision:
    """Whatever a kernel computes in, its output is no finer than the case's dtype."""
    return max(PRECISIONS[precision], PRECISIONS[dtype], key=lambda each: each.eps)
