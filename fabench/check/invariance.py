"""Whether a request's bits depend on the rest of its batch, or on how its prompt is cut into chunks."""

from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from fabench.check.cases import EdgeCase
from fabench.check.features import WHOLE_TILES
from fabench.check.findings import Finding
from fabench.check.integrity import Wrong
from fabench.check.outputs import misshapen
from fabench.check.patterns import dense_values, laid_out
from fabench.check.probe import Bound
from fabench.contenders import Contender
from fabench.inputs.layout import QKV
from fabench.inputs.mods import Mods
from fabench.inputs.work import Lengths
from fabench.refusals import Unsupported


def compare_bits(contender: Contender, edge: EdgeCase, seed: int, mods: Mods) -> Finding:
    """Runs the case's first request again: `alone`, or `in-chunks`."""
    (queries, keys), (q, k, v) = edge.lengths[0], dense_values(edge, seed, contender.device, mods)
    if edge.kv_dtype:
        raise Unsupported("the scales of an e4m3 cache follow from all of its keys")
    if edge.operation.sparse and edge.manner == "in-chunks":
        raise Unsupported("a sparse kernel gets single tokens, and knows of no chunks")
    if mods and edge.manner == "in-chunks":
        raise Unsupported("a mask or score function counts queries from a chunk's first")

    def run(case: EdgeCase, values: QKV) -> Tensor:
        inputs = laid_out(case, values, seed, mods)
        inputs = replace(inputs, sinks=None if inputs.sinks is None else torch.ones_like(inputs.sinks))
        if fault := misshapen(out := Bound(contender, inputs).call(), inputs.like_out):
            raise Wrong(fault)
        return out.flatten(0, -3)[: case.lengths[0].q].clone()

    def part(start: int, stop: int) -> Tensor:
        seen = keys - queries + stop
        case = replace(edge, lengths=(Lengths(stop - start, seen),), packed=edge.ragged and not edge.operation.cached)
        return run(case, (q[:1, start:stop].clone(), k[:1, :seen].clone(), v[:1, :seen].clone()))

    whole = run(edge, (q, k, v))
    again = torch.cat([part(*span) for span in pairwise([0, *_cuts(edge), queries])])
    if torch.equal(whole, again):
        return Finding(edge, "ok", same_bits=True)
    if not torch.equal(whole, run(edge, (q, k, v))):
        return Finding(edge, "ok", "even two equal calls differ", same_bits=False)
    how = "alone and in a batch" if edge.manner == "alone" else "at once and in chunks"
    remark = f"{int((whole != again).sum()):,} of a request's {whole.numel():,} entries differ {how}"
    return Finding(edge, "ok", remark, same_bits=False)


def _cuts(edge: EdgeCase) -> list[int]:
    """At a tile's edge; or inside one, and before the last token, which is then a decode step."""
    queries = edge.lengths[0].q
    if edge.manner == "alone":
        return []
    if queries < 2:
        raise Unsupported("it takes one query at a time")
    return (
        [WHOLE_TILES]
        if queries > WHOLE_TILES and queries % WHOLE_TILES == 0
        else sorted({queries // 3 or 1, queries - 1})
    )
