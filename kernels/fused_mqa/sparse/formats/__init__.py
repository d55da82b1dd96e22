"""How a cache holds a token. A cache is `[pages, page_size, 1, size]`, and a format of bytes is named by that size.

Such a format's module has its `WIDTH` in columns, `encode` and `decode` in PyTorch, and `load` in Triton. `APART` is
how many of a token's last bytes stand at the end of its page instead.
"""

from typing import Any

import triton
import triton.language as tl

from fused_mqa.common.primitives import narrow
from fused_mqa.sparse.formats import bytes288, bytes528, bytes584, bytes656, plain

FORMATS: dict[int, Any] = {656: bytes656, 584: bytes584, 528: bytes528, 288: bytes288}


@triton.jit
def load_keys(
    pages: tl.tensor, offsets: tl.tensor, stride_token: tl.tensor, exists: tl.tensor, dtype: tl.constexpr,
    FORMAT: tl.constexpr, PAGE_SIZE: tl.constexpr, spec: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The columns that are also V, and the others if there are any. A key that does not exist is 0."""
    rows = pages + offsets * stride_token
    if FORMAT == 656:
        values = bytes656.load(rows, exists, spec.has_fp8)
    elif FORMAT == 584:
        values = bytes584.load(rows, pages + PAGE_SIZE * 576 + offsets * 8, exists, spec.has_fp8)
    elif FORMAT == 528:
        values = bytes528.load(rows, exists, spec.has_fp8)
    elif FORMAT == 288:
        values = bytes288.load(rows, exists, spec.has_fp8)
    else:
        values = plain.load(rows, exists, spec.v_dim, spec.has_fp8)
    values = _rounded(values, dtype).reshape(rows.shape[0], spec.v_dim)
    if spec.rope_dim == 0:
        rope = values
    elif FORMAT == 656:
        rope = _rounded(bytes656.load_rope(rows, exists), dtype)
    else:
        rope = _rounded(plain.load(rows + spec.v_dim, exists, spec.rope_dim, spec.has_fp8), dtype)
    return values, rope


@triton.jit
def _rounded(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if x.dtype != dtype:
        x = narrow(x.to(tl.float32), dtype)
    return x
