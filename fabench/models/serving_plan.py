"""From the flags of `fabench model --engine vllm` to the suite that it runs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fabench.errors import FabenchError
from fabench.models.loading import load_config, most_positions
from fabench.models.plan import TIMEOUT_S, shape_of, speed_gates
from fabench.serving.traces import TracedRequest, read_trace
from fabench.suite import Case, Suite, Workload, format_length
from fabench.suite.case import FILE_PREFIX

_USUAL_KERNELS = ("vllm-fa3", "fused", "fused-fp8")
OWN_CACHES = {"fused-kv8": "int8_per_token_head"}  # vLLM's `kv_cache_dtype`, for which such a kernel gets an engine
KERNELS = (*_USUAL_KERNELS, *OWN_CACHES)
Load = tuple[int, int, int]  # requests, and the tokens of each one's prompt and answer

_LENGTHS = (4096, 65_536)
_LOADS = ((1, 1024, 128), (16, 8192, 128))
_TRACE_REQUESTS = 32
_MOST_REQUESTS, _MOST_TOKENS = 4096, 2**26  # of one case; its prompts are held as Python lists
# The engines differ in nothing but attention, share one GPU, and get the same prompts in every round.
_RESERVED = (
    *("model", "dtype", "load_format", "skip_tokenizer_init", "attention_backend", "attention_config"),
    *("enable_prefix_caching", "distributed_executor_backend"),
)


def serving_suite(
    name: str,
    *,
    lengths: Sequence[int],
    loads: Sequence[Load],
    trace: Path | None,
    requests: int | None,
    kernels: Sequence[str],
    baseline: str | None,
    dtype: str,
    rounds: int,
    engine_args: dict[str, Any],
    min_speedup: float | None,
) -> Suite:
    baseline = baseline or KERNELS[0]
    kernels = tuple(dict.fromkeys([baseline, *(kernels or _USUAL_KERNELS[1:])]))
    if other := next((kernel for kernel in kernels if kernel not in KERNELS), None):
        raise FabenchError(f"--engine vllm cannot serve on {other}; it takes {', '.join(KERNELS)}")
    if key := next((key for key in engine_args if key in _RESERVED or key.endswith("_parallel_size")), None):
        raise FabenchError(f"--engine-args cannot set {key}, which the comparison rests on")
    for kernel, cache in OWN_CACHES.items():
        if engine_args.get("kv_cache_dtype") == cache:
            raise FabenchError(
                f"--engine-args sets every engine's cache, and FA3 has no {cache}; use --kernel {kernel}"
            )
    config = load_config(name)
    most = engine_args.get("max_model_len")
    most = most if type(most) is int and most > 0 else most_positions(config) or max(_LENGTHS) + 1
    if not (lengths or loads or trace):
        lengths = [min(length, most - 1) for length in _LENGTHS]
        loads = [(count, min(prompt, most // 2), min(new, most // 2)) for count, prompt, new in _LOADS]
    shared = {"op": "serve", "model": name, "dtype": dtype, "causal": True, **shape_of(config)}

    def case(workload: str, asked: str, count: int, served: Sequence[TracedRequest], **keys: Any) -> Case:
        """`served` may list equal requests once."""
        if (longest := max(map(sum, served))) > most:
            raise FabenchError(f"{asked} has a request of {longest:,} tokens in all, and {name} takes at most {most:,}")
        if count > _MOST_REQUESTS or count * sum(map(sum, served)) > _MOST_TOKENS * len(served):
            raise FabenchError(f"{asked}: a case takes at most {_MOST_REQUESTS:,} requests and {_MOST_TOKENS:,} tokens")
        length = max(each.prompt_tokens for each in served)
        return Case(workload=workload, batch=count, q_len=length, kv_len=length, **shared, **keys)

    cases = [
        case("prompt", f"--length {format_length(length)}", 1, [TracedRequest(length, 1)], new_tokens=1)
        for length in sorted(set(lengths))
    ]
    for count, prompt, new in dict.fromkeys(loads):
        asked = f"--load {count}x{format_length(prompt)}+{new}"
        cases.append(case("load", asked, count, [TracedRequest(prompt, new)], new_tokens=new))
    if trace is not None:
        traced = _first_requests(trace, requests or _TRACE_REQUESTS)
        if len(traced) < (requests or 0):
            raise FabenchError(f"--requests {requests}: {trace} has only {len(traced)}")
        cases.append(case("trace", str(trace), len(traced), traced, inputs=f"{FILE_PREFIX}{trace}"))
    gates = speed_gates(kernels, min_speedup)
    workloads = tuple(
        Workload(name=title, baseline=baseline, kernels=kernels, cases=own, gates=gates)
        for title in ("prompt", "load", "trace")
        if (own := tuple(each for each in cases if each.workload == title))
    )
    suite = Suite(name=f"vllm-{Path(name).name}", timeout_s=TIMEOUT_S, rounds=rounds, workloads=workloads)
    usual = {
        "max_model_len": max(sum(request) for each in cases for request in requests_of(suite, each)),
        "max_num_seqs": min(max(each.batch for each in cases), 1024),
        "max_num_batched_tokens": 8192,
    }
    return suite.model_copy(update={"engine_args": usual | engine_args})


def requests_of(suite: Suite, case: Case) -> list[TracedRequest]:
    if case.input_file is None:
        return [TracedRequest(case.kv_len, case.new_tokens or 1)] * case.batch
    return _first_requests(suite.resolve(case.input_file), case.batch)


def _first_requests(trace: Path, count: int) -> list[TracedRequest]:
    """An engine gives every request at least one token."""
    return [each._replace(output_tokens=max(each.output_tokens, 1)) for each in read_trace(trace)[:count]]
