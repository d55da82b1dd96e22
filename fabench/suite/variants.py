"""A kernel whose settings or `args` hold lists stands for one variant for each combination of their values."""

import itertools
import json
import math
from typing import Any

from fabench.suite.model import KernelSpec

MAX_VARIANTS = 256


def variants_of(spec: KernelSpec) -> list[KernelSpec]:
    """Each is named for the values that vary, as in `mine block=64 warps=4`. Raises ValueError."""
    field = "args" if spec.call else "options"
    axes = {key: value if isinstance(value, list) and value else [value] for key, value in getattr(spec, field).items()}
    if (count := math.prod(map(len, axes.values()))) > MAX_VARIANTS:
        raise ValueError(f"its lists multiply out to {count:,} variants; a kernel may have {MAX_VARIANTS}")
    varying = [key for key, values in axes.items() if len(values) > 1]
    variants: dict[str, KernelSpec] = {}
    for values in itertools.product(*axes.values()):
        chosen = dict(zip(axes, values, strict=True))
        name = " ".join([spec.name, *(f"{key}={_spelt(chosen[key])}" for key in varying)])
        if name in variants:
            raise ValueError(f"the variant {name!r} is listed twice; write [[1, 1]] to pass a list as one value")
        variants[name] = spec.model_copy(
            update={"name": name, field: chosen, "variant_of": spec.name if varying else None}
        )
    return list(variants.values())


def _spelt(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), ensure_ascii=False)
