"""From the flags of `fabench advise` to its suite."""

import math
import os
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from fabench.advisor.options import OURS, Group, groups_for, token_bytes
from fabench.catalogue import KERNELS
from fabench.errors import FabenchError, SuiteError
from fabench.serving.configs import LayerShape, find_config, model_dtype, read_fields
from fabench.serving.configs.chosen import without_indexer
from fabench.serving.configs.reader import cache_shapes, text_model
from fabench.serving.configs.source import BUILT_IN
from fabench.serving.configs.weights import count_weights
from fabench.serving.mix import MIX, is_mix
from fabench.serving.strata import Layers, Strata, as_dense
from fabench.serving.trace_rows import Columns
from fabench.serving.traces import TracedRequest
from fabench.suite import KernelSpec, Suite, parse_suite
from fabench.suite.deployment import Deployment, Histogram, StratumSample
from fabench.suite.sources import Sources

# The fewest rounds, in short slices: the scatter of a step's times averages out over the steps.
_PACE = {"budget_s": 0.1, "slice_s": 0.04}
# Every other figure rests on the steps having run, and this gate fails unless they all did.
_GATE = {"kernel": OURS, "metric": "rel_error", "max": 0.01}
_TOKENS_IN_FLIGHT, _MOST_IN_FLIGHT = 2**19, 256
_MOST_CPU_PAIRS = 2**16  # of a query and a key, over the heads and cases of one workload
_BINS_PER_OCTAVE = 8


@dataclass(frozen=True)
class Question:
    model: str
    trace: str | None
    trace_columns: Columns | None
    tp: int
    max_error: float
    prefix_caching: bool
    token_budget: int
    max_requests: int | None
    steps: int
    kernels: Sequence[str]


def plan(question: Question) -> tuple[str, Suite]:
    """The suite as YAML; and as loaded from that, with the `deployment` that turns its run into advice."""
    home, sources = Path.cwd(), Sources(Path.cwd())
    config = os.path.abspath(path) if os.path.lexists(path := os.path.expanduser(question.model)) else question.model
    fields, (shapes, topk) = read_fields(find_config(config, home)), sources.kinds(config, True)
    layers = _layers(question, shapes, topk)
    trace_name = os.path.abspath(os.path.expanduser(question.trace)) if question.trace else MIX
    if not question.trace and not is_mix(MIX, home):
        raise FabenchError(f"{MIX} in this folder has the name of the built-in trace; give --trace, or run elsewhere")
    traffic = trace_name, question.trace_columns, question.prefix_caching
    trace = sources.trace(*traffic)
    max_requests = question.max_requests or _usual_in_flight(trace.requests)
    sampler = sources.sampler(*traffic, question.token_budget, max_requests, layers)
    assert isinstance(sampler, Strata)

    defaults = {"op": "step", "config": config, "tp": question.tp, "dtype": model_dtype(fields) or "bf16"}
    defaults |= {"trace": trace_name, "trace_columns": question.trace_columns and list(question.trace_columns)}
    defaults |= {"prefix_caching": question.prefix_caching, "token_budget": question.token_budget}
    defaults |= {"max_requests": max_requests, "sampling": "stratified", "steps": question.steps}
    groups = _groups(question, layers, topk)
    top = {"name": _name(config), "requires": "cuda" if _needs_gpu(sampler, question.steps, layers) else None}
    text = _yaml(top | _PACE | {"defaults": defaults}, groups)
    suite = parse_suite(text, home / "advise.yaml", sources=sources)

    lengths = [prompt + max(output - 1, 0) for prompt, output in trace.requests]
    positions = text_model(fields)[0].get("max_position_embeddings")
    deployment = Deployment(
        model=question.model,
        served_name=None if os.path.isfile(config) or config in BUILT_IN else question.model,
        tp=question.tp,
        max_error=question.max_error,
        trace=question.trace and Path(question.trace).name,
        prefix_caching=question.prefix_caching,
        token_budget=question.token_budget,
        max_requests=max_requests,
        requests=len(lengths),
        tokens=sum(lengths) - sum(trace.cached),
        played_tokens=sum(sampler.tokens),
        too_long=sum(length > positions for length in lengths) if type(positions) is int else 0,
        strata=strata_of(sampler, question.steps),
        cache_bytes=_cache_bytes(fields, question, lengths),
        **_weights(fields, question.tp),
    )
    # As variants of one kernel, those of ours that this GPU lacks leave the run complete.
    own = {name for group in groups for name in group.kernels if KERNELS[name].own and name != OURS}
    kernels = {name: KernelSpec(name=name, use=name, variant_of=OURS) for name in sorted(own)}
    return text, suite.model_copy(update={"deployment": deployment, "kernels": kernels})


def strata_of(sampler: Strata, count: int, seed: int = 0) -> tuple[StratumSample, ...]:
    draws = sampler.draws(count, seed)
    steps = sampler.steps({number for each in draws for number, _ in each})
    places = {step: place for place, step in enumerate(dict.fromkeys(steps.values()))}
    return tuple(
        StratumSample(
            has_chunks=stratum.has_chunks,
            steps=len(stratum.numbers),
            draws=tuple((places[steps[number]], weight) for number, weight in own),
            tokens=_histogram(sampler.tokens[number] for number in stratum.numbers),
            requests=_histogram(sampler.sizes[number] for number in stratum.numbers),
        )
        for stratum, own in zip(sampler.strata, draws, strict=True)
    )


def _histogram(values: Iterable[int]) -> Histogram:
    bins = defaultdict(list)
    for value in values:
        bins[round(_BINS_PER_OCTAVE * math.log2(value))].append(value)
    return tuple((round(statistics.fmean(own), 2), len(own)) for _, own in sorted(bins.items()))


def _layers(question: Question, shapes: Counter[LayerShape], topk: int | None) -> Layers:
    try:
        return tuple((as_dense(shape.on_one_gpu(question.tp), topk), count) for shape, count in shapes.items())
    except ValueError as error:
        raise FabenchError(f"--tp {question.tp}: {error}") from None


def _usual_in_flight(requests: Sequence[TracedRequest]) -> int:
    """An engine's cache holds only so many tokens, which the model of the engine does not know."""
    fitting = max(1, int(_TOKENS_IN_FLIGHT / statistics.fmean(map(sum, requests))))
    return min(_MOST_IN_FLIGHT, 2 ** (fitting.bit_length() - 1))


def _groups(question: Question, layers: Layers, topk: int | None) -> list[Group]:
    groups = groups_for([shape for shape, _ in layers], question.kernels, is_sparse=topk is not None)
    if absent := [name for name in question.kernels if not any(name in group.kernels for group in groups)]:
        raise FabenchError(f"--kernel {absent[0]} cannot serve the layers of {question.model}")
    return groups


def _needs_gpu(sampler: Strata, count: int, layers: Layers) -> bool:
    """Triton's interpreter would take hours over a real model's steps."""
    pairs = sum(queries * keys for step in sampler.draw(count, 0) for queries, keys in step)
    return pairs * sum(shape.heads for shape, _ in layers) > _MOST_CPU_PAIRS


def _name(config: str) -> str:
    path = Path(config)
    name = path.parent.name if path.name == "config.json" else path.name.removesuffix(".json")
    return "-".join(["advise", *re.findall(r"[\w.]+", name)])[:80]


def _yaml(top: dict[str, Any], groups: Sequence[Group]) -> str:
    def given(keys: dict[str, Any]) -> dict[str, Any]:
        return {key: given(value) if isinstance(value, dict) else value for key, value in keys.items() if value}

    workloads = [{"name": name, **keys, "baseline": own[0], "kernels": list(own)} for name, keys, own in groups]
    workloads[0]["gates"] = [_GATE]
    spelling: dict[str, Any] = {"sort_keys": False, "allow_unicode": True, "width": math.inf}
    text = yaml.safe_dump(given(top), **spelling)
    return text + yaml.safe_dump({"workloads": workloads}, default_flow_style=None, **spelling)


def _cache_bytes(fields: dict[str, Any], question: Question, lengths: Sequence[int]) -> dict[str, float]:
    """A layer with a window keeps only so many tokens of a request, so this is the mean over the requests' tokens."""
    try:
        shapes = cache_shapes(without_indexer(fields)[0])
    except ValueError as error:
        raise SuiteError(str(error), question.model) from None
    sizes = defaultdict[str, float](float)
    for shape, count in shapes.items():
        most = shape.most_keys
        kept = sum(min(length, most) for length in lengths) / sum(lengths)
        for name, size in token_bytes(shape.on_one_gpu(question.tp)).items():
            sizes[name] += count * kept * size
    return dict(sizes)


def _weights(fields: dict[str, Any], gpus: int) -> dict[str, Any]:
    try:
        return {"weights": count_weights(fields, gpus)}
    except ValueError as error:
        return {"why_no_weights": str(error)}
