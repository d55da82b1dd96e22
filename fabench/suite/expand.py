"""Multiplying a workload's lists out into cases."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fabench.catalogue import OPS
from fabench.serving.configs import LayerShape, heads_per_gpu
from fabench.serving.files import remark
from fabench.serving.schedule import Step
from fabench.serving.strata import FEWEST_DRAWS, as_dense
from fabench.suite.case import (
    DEFAULT_OUTLIER_SHARE,
    SPARSE_KEYS,
    SPARSE_PAGE_SIZE,
    SPARSE_V_DIM,
    STEP_PAGE_SIZE,
    Case,
    Requests,
    format_key,
)
from fabench.suite.grammar import (
    AXES,
    TRACE_DEFAULTS,
    TRACE_LIMITS,
    CaseKeys,
    Defaults,
    RequestKeys,
    WorkloadKeys,
)
from fabench.suite.sources import Draw, Sources

MAX_REQUESTS = 65_536
MAX_CHOSEN_KEYS = 2**20
MAX_DRAWN_REQUESTS = 2_000_000

_Values = dict[str, Any]
_ORDER = [*(key for key in CaseKeys.model_fields if key not in AXES and key != "node"), *AXES]
# The ways to give a case's lengths. A stronger mapping that uses one sets the others aside.
_LENGTH_WAYS = (("requests",), ("trace",), ("kv_len", "q_len", "batch", "ragged"))
# Keys that no case records, with their defaults. Each value is another deployment, and no total may add up two of them.
_SPLITTING_KEYS = {"tp": 1, "prefix_caching": False}
# Likewise beside a config or a trace; but their cases stay in one workload, and differ in `total`.
_TOTAL_KEYS: tuple[str, ...] = ("config", "trace", "trace_columns", "token_budget", "max_requests", "steps", "sampling")
_TOTAL_KEYS += LayerShape._fields
_CACHE = ("`op: decode` or `op: step`", lambda keys: OPS[keys.get("op", "prefill")].cached)
# Keys that mean something on some cases only, with what those have and its test.
_CONDITIONAL_KEYS: dict[str, tuple[str, Callable[[_Values], bool]]] = {
    **dict.fromkeys(("page_size", "kv_dtype", "kv_layout"), _CACHE),
    "max_len": ("`op: step`", lambda keys: OPS[keys.get("op", "prefill")].mixed),
    **dict.fromkeys(TRACE_DEFAULTS, ("`trace`", lambda keys: "trace" in keys)),
    **dict.fromkeys(
        ("topk", "overlap", "extra_topk"), ("`op: sparse`", lambda keys: OPS[keys.get("op", "prefill")].sparse)
    ),
    "outlier_share": ("`inputs: outliers`", lambda keys: keys.get("inputs") == "outliers"),
}
_FIXED_IF_SPARSE: _Values = {"kv_heads": 1, "latent": True, "softcap": 0, "attention_chunk": 0}
_FIXED_IF_SPARSE |= dict.fromkeys(("window", "kv_dtype", "mask", "score"))


def count_cases(defaults: Defaults | None, workload: WorkloadKeys, sources: Sources) -> int:
    """At most; no trace is read."""
    total = 0
    for layers in _points(defaults, workload):
        axes = _axes(layers)
        sizes = {key: len(values) for key, values in axes.items()}
        if "trace" in axes:
            sizes["steps"] = sum(axes.get("steps", [TRACE_DEFAULTS["steps"]]))
        if "config" in axes:
            sizes["config"] = sum(len(sources.kinds(name, False)[0]) for name in axes["config"])
        total += math.prod(sizes.values())
    return total


def expand_cases(name: str, defaults: Defaults | None, workload: WorkloadKeys, sources: Sources) -> tuple[Case, ...]:
    """Where `tp` or `prefix_caching` has several values, the cases of each are in a workload such as `name tp=4`."""
    choices = list(_choices(name, defaults, workload, sources))
    for keys, layers in choices:
        _check_trace(keys, layers, sources)
    split = {key: usual for key, usual in _SPLITTING_KEYS.items() if len({k.get(key, usual) for k, _ in choices}) > 1}
    weights: dict[tuple[Case, str | None], float] = {}
    for (keys, layers), total in zip(choices, _totals([keys for keys, _ in choices]), strict=True):
        label = " ".join([name, *(format_key(key, keys.get(key, usual)) for key, usual in split.items())])
        for case, weight in _cases(label, keys, layers, sources).items():
            weights.setdefault((case, total), weight)
    cases, repeats = [], Counter[Case]()
    for (case, total), weight in weights.items():
        more = {"weight": float(f"{weight:.6g}") or None, "total": total, "repeat": repeats[case]}
        cases.append(Case.model_validate(dict(case) | more) if weight or total or repeats[case] else case)
        repeats[case] += 1
    return tuple(cases)


def _totals(choices: Sequence[_Values]) -> list[str | None]:
    """For each choice, the values that tell its model and traffic from those of the others."""
    own = [TRACE_DEFAULTS | keys if keys.keys() & {"config", "trace"} else {} for keys in choices]
    listed = [key for key in _TOTAL_KEYS if len({keys.get(key, ...) for keys in own if keys}) > 1]

    def spell(key: str, value: Any) -> str:
        return format_key(key, "+".join(value) if isinstance(value, tuple) else value)

    return [" ".join(spell(key, keys[key]) for key in listed if key in keys) or None for keys in own]


def _choices(
    name: str, defaults: Defaults | None, workload: WorkloadKeys, sources: Sources
) -> Iterator[tuple[_Values, list[CaseKeys]]]:
    """Each choice of one value for every key, without the keys that mean nothing there, and the mappings behind it."""
    used = set[str]()
    for layers in _points(defaults, workload):
        axes = _axes(layers)
        if not axes.keys() & {"kv_len", "requests", "trace"}:
            raise layers[-1].node.error(f"workload {name!r} needs `seq_len` or `kv_len`; a step may have `requests`")
        for values in itertools.product(*axes.values()):
            keys = dict(zip(axes, values, strict=True))
            operation = OPS[keys.get("op", "prefill")]
            for key in keys.keys() & {"requests", "trace"}:
                if not (operation.mixed or operation.sparse):
                    raise _source(layers, key).error(f"{key} has no effect: it needs `op: step` or `op: sparse`")
            if "config" in keys:
                keys = _with_chosen_keys(keys, layers, sources)
            idle = {key for key, (_, applies) in _CONDITIONAL_KEYS.items() if not applies(keys)}
            used |= _CONDITIONAL_KEYS.keys() - idle
            yield {key: keys[key] for key in keys.keys() - idle}, layers
    for key in _CONDITIONAL_KEYS.keys() - used:
        for layer in (workload, *(workload.cases or ())):
            if any(value and value != "separate" for value in getattr(layer, key) or ()):
                raise layer.at(key).error(f"{key} has no effect: it needs {_CONDITIONAL_KEYS[key][0]}")


def _with_chosen_keys(keys: _Values, layers: list[CaseKeys], sources: Sources) -> _Values:
    """A model that chooses its keys does so in prefill, in decode and in steps, so all give sparse cases."""
    operation = OPS[keys.get("op", "prefill")]
    if (topk := sources.kinds(keys["config"], operation.cached)[1]) is None:
        return keys
    if operation.gradients:
        raise _source(layers, "config").error(
            "index_topk: this model attends to chosen keys, for which there is no backward pass"
        )
    queries = {"q_len": operation.usual_q_len(keys["kv_len"])} if "kv_len" in keys else {}
    return queries | {"topk": topk} | keys | {"op": "sparse"}


def _check_trace(keys: _Values, layers: list[CaseKeys], sources: Sources) -> None:
    """The limits, before any step is made."""
    if "trace" not in keys:
        return
    for key, most in TRACE_LIMITS.items():
        if keys.get(key, 0) > most:
            raise _source(layers, key).error(f"{key}: expected at most {most:,}")
    if keys.get("sampling") == "stratified" and keys.get("steps", FEWEST_DRAWS) < FEWEST_DRAWS:
        raise _source(layers, "steps").error(f"steps: stratified sampling needs at least {FEWEST_DRAWS}")
    kinds = len(sources.kinds(keys["config"], True)[0]) if "config" in keys else 1
    sources.drawn_requests += kinds * sources.count_requests(_draw(keys, layers, sources))
    if sources.drawn_requests > MAX_DRAWN_REQUESTS:
        raise _source(layers, "steps", "trace").error(
            f"the steps that a suite draws may hold {MAX_DRAWN_REQUESTS:,} requests in all; draw fewer `steps`"
        )


def _draw(keys: _Values, layers: list[CaseKeys], sources: Sources) -> Draw:
    settings: _Values = TRACE_DEFAULTS | {"input_seed": 0, "layers": None} | keys
    if settings["sampling"] == "stratified":
        cases = [(_case("", shape | {"kv_len": 1}), count) for shape, count in _shapes(keys, layers, sources)]
        settings["layers"] = tuple(
            (as_dense(LayerShape(*(getattr(case, key) for key in LayerShape._fields)), case.chosen_keys), count)
            for case, count in cases
        )
    return Draw(*(settings[key] for key in Draw._fields))


def _cases(workload: str, keys: _Values, layers: list[CaseKeys], sources: Sources) -> dict[Case, float]:
    """Those that one value of each key stands for, with their weights; 0 where there is just the one."""
    steps: list[tuple[_Values, float]] = [({}, 1)]
    if "requests" in keys:
        steps = [(_lengths(_typed(keys["requests"])), 1)]
    if "trace" in keys:
        drawn = sources.steps(_draw(keys, layers, sources))
        steps = [(_lengths(_grouped(step)), weight) for step, weight in drawn.items()]
    weights = Counter[Case]()
    for (shape, count), (lengths, weight) in itertools.product(_shapes(keys, layers, sources), steps):
        weights[_checked(_case(workload, shape | lengths), layers)] += count * weight  # type: ignore[assignment]
    return dict(weights) if "trace" in keys or len(weights) > 1 else dict.fromkeys(weights, 0)


def _shapes(keys: _Values, layers: list[CaseKeys], sources: Sources) -> Iterator[tuple[_Values, int]]:
    """A case's own keys for each kind of layer, on one GPU, with the number of such layers."""
    own = {key: value for key, value in keys.items() if key in AXES}
    if "config" not in keys:
        yield _on_one_gpu(own, keys.get("tp", 1), layers), 1
        return
    if dtype := sources.dtype(keys["config"]):
        own.setdefault("dtype", dtype)
    for shape, count in sources.kinds(keys["config"], OPS[keys.get("op", "prefill")].cached)[0].items():
        gpus, rest = divmod(shape.heads, own.get("heads", shape.heads))
        if gpus > 1 and not rest and shape.kv_heads > 1 and "kv_heads" not in own:
            remark(f"heads {own['heads']} keeps every KV head of {keys['config']}; one GPU's share is `tp: {gpus}`")
        yield _on_one_gpu(shape._asdict() | own, keys.get("tp", 1), layers), count


def _on_one_gpu(keys: _Values, gpus: int, layers: list[CaseKeys]) -> _Values:
    heads, kv_heads = (keys.get(key, Case.model_fields[key].default) for key in ("heads", "kv_heads"))
    if heads % kv_heads:
        raise _source(layers, "kv_heads", "heads").error(f"kv_heads {kv_heads} does not divide heads {heads}")
    try:
        heads, kv_heads = heads_per_gpu(heads, kv_heads, gpus)
    except ValueError as error:
        raise _source(layers, "tp").error(f"tp: {error}") from None
    return keys | {"heads": heads, "kv_heads": kv_heads}


def _points(defaults: Defaults | None, workload: WorkloadKeys) -> Iterator[list[CaseKeys]]:
    """For each entry of `cases`, the mappings that set its keys, weakest first."""
    shared: list[CaseKeys] = [workload] if defaults is None else [defaults, workload]
    if workload.cases is None:
        yield shared
    elif not workload.cases:
        raise workload.at("cases").error("cases: the list is empty")
    for point in workload.cases or ():
        yield [*shared, point]


def _axes(layers: list[CaseKeys]) -> dict[str, list[Any]]:
    axes: dict[str, list[Any]] = {}
    for layer in layers:
        own = {key: values for key, values in layer.given().items() if key in _ORDER}
        if "seq_len" in own:
            if "kv_len" in own:
                raise layer.at("kv_len").error("give `seq_len` or `kv_len`, not both")
            own["kv_len"] = own.pop("seq_len")
        ways = [way for way in _LENGTH_WAYS if own.keys() & set(way)]
        if len(ways) > 1:
            raise layer.at(ways[0][0]).error(f"{ways[0][0]} gives the lengths, so leave out {', '.join(ways[1])}")
        replaced = {key for way in _LENGTH_WAYS if ways and way not in ways for key in way}
        replaced |= set(LayerShape._fields if "config" in own else ())
        axes = {key: values for key, values in axes.items() if key not in replaced} | own
    # The order of the keys in the file does not change the order of the cases. The length varies fastest.
    return {key: axes[key] for key in sorted(axes, key=lambda key: (key in ("kv_len", "requests"), _ORDER.index(key)))}


def _case(workload: str, keys: _Values) -> Case:
    operation = OPS[keys.get("op", "prefill")]
    keys.setdefault("q_len", operation.usual_q_len(keys["kv_len"]))
    if keys.get("inputs") == "outliers":
        keys.setdefault("outlier_share", DEFAULT_OUTLIER_SHARE)
    if operation.sparse:
        keys = SPARSE_KEYS | keys
        usual = {
            "topk": SPARSE_KEYS["topk"],
            "page_size": SPARSE_PAGE_SIZE,
            "head_dim_v": min(keys["head_dim"], SPARSE_V_DIM),
        }
        keys |= {key: value for key, value in usual.items() if keys.get(key) is None}
    if keys.get("head_dim_v") == keys.get("head_dim", Case.model_fields["head_dim"].default):
        del keys["head_dim_v"]
    if operation.mixed:
        keys = {"causal": True} | keys | {"page_size": keys.get("page_size") or STEP_PAGE_SIZE}
    return Case(workload=workload, **keys)


def _checked(case: Case, layers: list[CaseKeys]) -> Case:
    for key, value in _FIXED_IF_SPARSE.items() if case.operation.sparse else ():
        if getattr(case, key) != value:
            raise _source(layers, key, "config").error(
                f"{key}: a sparse case has {format_key(key, value)}, since it attends to chosen keys of one latent head"
            )
    if case.chosen_keys > MAX_CHOSEN_KEYS:
        raise _source(layers, "topk", "extra_topk", "config").error(
            f"a query may choose at most {MAX_CHOSEN_KEYS:,} keys"
        )
    if case.latent and case.v_dim > case.head_dim:
        raise _source(layers, "head_dim_v").error(
            f"head_dim_v {case.v_dim} is more than head_dim {case.head_dim}, but a latent V is a part of K"
        )
    if case.latent and case.kv_layout != "separate":
        raise _source(layers, "kv_layout").error("a latent V is a part of K, so there is nothing to interleave")
    if case.operation.mixed and case.q_len > case.kv_len:
        raise _source(layers, "q_len").error(_too_few_keys(case.q_len, case.kv_len))
    if case.max_len and case.max_len < case.kv_len:
        raise _source(layers, "max_len").error(f"max_len is {case.max_len:,}, but a request has {case.kv_len:,} keys")
    if (case.operation.mixed or case.requests) and case.batch > MAX_REQUESTS:
        raise _source(layers, "batch" if not case.requests else "requests").error(
            f"a step may have at most {MAX_REQUESTS:,} requests"
        )
    return case


def _source(layers: list[CaseKeys], *keys: str) -> Any:
    """The node of the first of `keys` that some mapping sets."""
    return next(layer.at(key) for key in keys for layer in reversed(layers) if key in layer.given())


def _typed(requests: Sequence[RequestKeys]) -> list[Requests]:
    for each in requests:
        if each.q_len > each.kv_len:
            raise each.at("q_len").error(_too_few_keys(each.q_len, each.kv_len))
    return [Requests(each.q_len, each.kv_len, each.count) for each in requests]


def _too_few_keys(q_len: int, kv_len: int) -> str:
    return f"q_len {q_len} is more than kv_len {kv_len}, which counts the step's own tokens too"


def _grouped(step: Step) -> list[Requests]:
    return [Requests(*lengths, len(list(same))) for lengths, same in itertools.groupby(step)]


def _lengths(requests: Sequence[Requests]) -> _Values:
    q_lens, kv_lens, numbers = zip(*requests, strict=True)
    return {"requests": tuple(requests), "batch": sum(numbers), "q_len": max(q_lens), "kv_len": max(kv_lens)}
