"""What a report says about a run of `fabench advise`: one table, two recommendations, and what they rest on."""

import shlex
from collections.abc import Iterator, Sequence

from fabench.advisor.comparison import MEMORY_SHARE, Comparison, Option
from fabench.advisor.options import OURS
from fabench.errors import install_hint
from fabench.report.document import Cell, Column, Room, Section, Table
from fabench.report.figures import figure_cell, format_figure
from fabench.results import Estimate, Run
from fabench.serving.mix import KINDS
from fabench.suite import format_length
from fabench.suite.deployment import Deployment
from fabench.verdict.wording import count


def advice_sections(run: Run) -> list[Section]:
    comparison, on_cpu = Comparison(run), run.environment.device == "cpu"
    title = f"Attention for {comparison.deployment.model}" + " (CPU times: no speed result)" * on_cpu
    table = Section(title, _caption(comparison), _table(comparison))
    notes = Section("How to read it", items=[*_columns(comparison), *_limits(run, comparison)])
    obstacles = {
        "The times are those of a CPU.": on_cpu,
        "The run is unfinished. Repeat `fabench advise` with --resume and --out.": run.pending_cases(),
        "No kernel was right and timed on every step.": not comparison.options,
    }
    if causes := [cause for cause, applies in obstacles.items() if applies]:
        return [table, notes, Section("No recommendation", items=causes)]
    limit = comparison.deployment.max_error
    wide = [option for option in comparison.options if option.is_16_bit]
    within = [option for option in comparison.options if option.error <= limit]
    return [
        table,
        notes,
        _recommendation("Recommended in 16 bits", wide, comparison),
        _recommendation(f"Recommended within an error of {limit:g}", within, comparison),
    ]


def _caption(comparison: Comparison) -> str:
    deployment = comparison.deployment
    steps, drawn = sum(each.steps for each in deployment.strata), sum(len(each.draws) for each in deployment.strata)
    part = f"the whole of {_traffic(deployment)}: {count(deployment.requests, 'request')} in {count(steps, 'step')}"
    if deployment.played_tokens < deployment.tokens:
        tokens = f"{deployment.played_tokens:,} of its {deployment.tokens:,} tokens"
        part = f"only the first {steps:,} steps of {_traffic(deployment)}, which hold {tokens}"
    engine = f"up to {format_length(deployment.token_budget)} tokens and {count(deployment.max_requests, 'request')}"
    caching = f"{'with' if deployment.prefix_caching else 'without'} prefix caching"
    timed = "Every step was timed" if drawn == steps else f"{drawn} steps were drawn and timed"
    over = f" Speedups are over {_name(comparison.reference)}." if comparison.reference else ""
    return f"On {count(deployment.tp, 'GPU')}, for {part}. A step has {engine}, {caching}. {timed}.{over}"


def _traffic(deployment: Deployment) -> str:
    kinds = (f"{number} of {format_length(prompt)}+{output}" for number, (prompt, output) in KINDS)
    return deployment.trace or f"the built-in mix ({', '.join(kinds)} prompt and output tokens)"


def _table(comparison: Comparison) -> Table:
    columns = [Column("kernel"), Column("cache"), Column("GPU-s", True), Column("95%", True), Column("speedup", True)]
    columns += [Column("95%", True, Room.WIDE), Column("of step", True), Column("whole step", True)]
    columns += [Column("95%", True, Room.WIDE), Column("error", True), Column("bytes a token", True)]
    columns += [Column("tokens that fit", True), Column("tokens a GiB", True), Column("in vLLM")]
    rows = []
    for option in comparison.options:
        seconds, share = comparison.gpu_seconds(option), comparison.share_of_step(option)
        row = [Cell(option.kernel), Cell(option.cache), figure_cell("amount", seconds.value), _margin(seconds)]
        is_base = option is comparison.reference
        row += _gain(comparison.speedup(option, comparison.reference) if comparison.reference else None, is_base)
        row += [
            Cell() if share is None else Cell(f"{share:.0%}", share),
            *_gain(comparison.step_speedup(option), is_base),
        ]
        size, fit = comparison.deployment.cache_bytes[option.cache], comparison.tokens_that_fit(option.cache)
        row += [figure_cell("rel_error", option.error), figure_cell("tokens", size), figure_cell("tokens", fit)]
        row.append(figure_cell("tokens", 2**30 // size if fit is None else None))
        rows.append([*row, Cell("yes" if option.offer.flags else "no")])
    return Table(columns, rows)


def _gain(speedup: Estimate | None, is_base: bool) -> list[Cell]:
    if speedup is None:
        return [Cell(), Cell()]
    return [Cell("base", 1), Cell()] if is_base else [figure_cell("speedup", speedup.value), _margin(speedup)]


def _margin(estimate: Estimate) -> Cell:
    """Its upper side, which is the wider."""
    share = (estimate.high or estimate.value) / estimate.value - 1
    return Cell(f"±{share:.1%}" if share < 0.1 else f"±{share:.0%}", share)


def _columns(comparison: Comparison) -> Iterator[str]:
    deployment = comparison.deployment
    yield "GPU-s: seconds of attention, summed over the GPUs. The 95% intervals cover the draw of steps and the timing."
    if comparison.rest_us:
        steps = "steps without chunks of prompts" if comparison.is_latent else "steps"
        others = "norms, activations, sampling, the host" + ", transfers between GPUs" * (deployment.tp > 1)
        experts = " Tokens choose their experts evenly." if deployment.weights and deployment.weights.routed else ""
        yield (
            f"Of step, whole step: attention's share of the {steps}, and their speedup. The rest of them is estimated "
            f"as {format_figure('us', comparison.rest_us)} of products with the weights, at this GPU's measured rates."
            f"{experts} Not counted: {others}. So expect a server to gain less."
        )
    else:
        cause = deployment.why_no_weights or "every step has a chunk of a prompt"
        yield f"Attention's share of a step is not known, since {cause}. A server gains less than the speedup."
    yield "Error: of attention's output on random inputs, with the cache's rounding. It is not the model's quality."
    if comparison.weight_bytes and comparison.tokens_that_fit("bf16") is not None:
        weights = f"{format_figure('amount', comparison.weight_bytes / 2**30)} GiB of weights"
        memory = f"{MEMORY_SHARE:.0%} of the memory, less {weights}"
        yield f"Bytes are on each GPU. Tokens fit in {memory}; an engine's own buffers take some of that."


def _limits(run: Run, comparison: Comparison) -> Iterator[str]:
    deployment, cases = comparison.deployment, run.suite.workloads[0].cases
    if any(case.window is not None or case.attention_chunk for case in cases):
        yield "A layer with a window keeps only so many tokens, so the bytes are a mean over these requests."
    if any(case.topk for case in cases):
        yield (
            "Each token's keys were chosen at random. The model's indexer, which chooses them, was not timed, and its "
            "own cache is not in the bytes. Both are the same for every row."
        )
    elif comparison.is_latent:
        yield (
            "Chunks of prompts were timed over the latent cache. vLLM expands it for a long chunk, which "
            "was not timed, so its GPU-seconds differ. FlashMLA was not timed either, in 16 bits or in FP8."
        )
    held = max(sum(each.kv_len * each.number for each in case.requests) for case in cases)
    if (fit := comparison.tokens_that_fit("bf16")) == 0:
        yield f"The weights leave no room for a cache on {count(deployment.tp, 'such GPU')}; raise --tp."
    elif fit is not None and held > fit:
        yield (
            f"A drawn step holds {held:,} tokens, more than fit in 16 bits. An engine would run fewer requests at "
            "once there, as --max-requests does."
        )
    if deployment.too_long:
        yield f"Counted, though longer than max_position_embeddings: {count(deployment.too_long, 'request')}."
    for kernel, cache, timed, wanted in comparison.partial:
        yield f"{kernel} over {cache} has no total: it was right and timed on only {timed} of {count(wanted, 'case')}."


def _recommendation(title: str, options: Sequence[Option], comparison: Comparison) -> Section:
    if not options:
        return Section(title, items=["None: the table has no such kernel."])
    if options == [comparison.reference] and options[0].kernel == OURS:
        hint = f"On a Hopper GPU, {install_hint('vllm')} adds vLLM's FA3."
        return Section(title, items=[f"None: only {OURS} ran on every step, so nothing shows that it is best. {hint}"])
    chosen, tied = comparison.choose(options)
    items = [_describe(chosen, tied, comparison)]
    if not chosen.offer.flags and (offered := [option for option in options if option.offer.flags]):
        chosen, tied = comparison.choose(offered)
        items.append(f"Of those that vLLM offers, {_describe(chosen, tied, comparison)}")
    if not (comparison.reference and comparison.reference.kernel == "vllm-fa3"):
        items.append("vLLM's own FA3 has no total here, so none of this shows a gain over vLLM's default.")
    return Section(title, items=items, command=_command(chosen, comparison.deployment) if chosen.offer.flags else "")


def _describe(option: Option, tied: Sequence[Option], comparison: Comparison) -> str:
    figures = []
    if comparison.reference and option is not comparison.reference:
        figures.append(
            f"{format_figure('speedup', comparison.speedup(option, comparison.reference).value)} in attention"
        )
        if (whole := comparison.step_speedup(option)) and not comparison.is_latent:
            figures.append(f"about {format_figure('speedup', whole.value)} over whole steps")
    figures.append(f"an error of {format_figure('rel_error', option.error)}")
    ties = f"Its time cannot be told from that of {', or '.join(map(_name, tied))}." if tied else ""
    return " ".join(filter(None, [f"{_name(option)}: {', '.join(figures)}.", ties, option.offer.remark]))


def _name(option: Option) -> str:
    return f"{option.kernel} with the {option.cache} cache"


def _command(option: Option, deployment: Deployment) -> str:
    engine = ["--tensor-parallel-size", str(deployment.tp)] * (deployment.tp > 1)
    return shlex.join(["vllm", "serve", deployment.served_name or "MODEL", *engine, *option.offer.flags])
