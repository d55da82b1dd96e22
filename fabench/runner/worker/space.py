"""Every `KernelConfig` that one of our kernels accepts on a case."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fabench.contenders import Contender
from fabench.contenders.fused import Fused
from fabench.inputs.layout import Inputs
from fabench.runner.protocol import Config, Space
from fused_mqa import KernelConfig, Plan, UnsupportedError

_TILES = (16, 32, 64, 128, 192, 256)
# None leaves a switch to the path, which may not have it at all.
_VALUES: dict[str, Sequence[Any]] = {
    "block_q": _TILES,
    "block_k": _TILES,
    "prefetch": range(1, 9),
    "num_warpgroups": range(1, 5),
    "pingpong": (True, False),
    "persistent": (True, False),
    "pack_gqa": (None, False),
}


def space_of(contender: Contender, inputs: Inputs) -> Space:
    assert isinstance(contender, Fused)
    operands = contender.prepare(inputs)
    default = contender.plan(operands)
    legal = {}
    for values in itertools.product(*_VALUES.values()):
        try:
            plan = contender.plan(operands, KernelConfig(path=default.path, **dict(zip(_VALUES, values, strict=True))))
        except UnsupportedError:
            continue
        legal[plan.config] = _settings(plan)
    return Space(default.key, _settings(default), list(legal.values()))


def _settings(plan: Plan) -> Config:
    return dict(replace(plan.config, path=None, block_v=None).given())
