"""What each command does, from its parsed flags to its exit code. Results go to stdout, remarks to stderr."""

import re
import shlex
import sys
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from rich.console import Console

from fabench.errors import Exit, FabenchError, worst
from fabench.ncu import read_report, to_json
from fabench.report import terminal
from fabench.results import Run, RunInfo, RunWriter, merge_runs, read_run, write_csv
from fabench.results.ownership import COMPARISON_FILES, check_replaceable
from fabench.results.writer import check_free
from fabench.suite import Case, Selection, Suite, load_suite
from fabench.verdict import Comparison, Verdict, compare, judge
from fabench.verdict.differences import mixed_pacings


def dry_run(suite: Suite, selection: Selection) -> int:
    cases = chosen_cases(suite, selection)
    workloads = {workload.name: workload for workload in suite.workloads}
    for case in cases:
        workload = workloads[case.workload]
        line = f"{case.case_id}  {', '.join([f'{workload.baseline} (baseline)', *workload.kernels[1:]])}"
        profiled = [kernel for kernel in workload.kernels if selection.profile and workload.profiles(case, kernel)]
        print(f"{line}; profiles {', '.join(profiled)}" if profiled else line)
    _remark(f"{suite.name}: {len(cases)} of {len(suite.cases)} cases")
    return Exit.OK


def sweep(
    suite: Suite,
    selection: Selection,
    *,
    out: Path | None,
    force: bool,
    resume: bool,
    device: str | None,
    against: Path | None = None,
    strict: bool = False,
    executor: str = "local",
    **tolerances: float,
) -> int:
    from fabench.runner.building import build_in_place
    from fabench.runner.executors import open_executor

    cases = chosen_cases(suite, selection)
    earlier = read_run(against) if against else None  # first, so that a mistyped path costs no GPU time
    if earlier and (mixed := mixed_pacings(earlier.suite, suite)):
        raise FabenchError(f"--against {against}: {mixed}. Measure the old run again, or set `pacing`")
    folder = out or default_folder(suite.name, selection)
    build_in_place(suite, cases)
    with open_executor(suite, cases, device, executor) as runner:
        info = RunInfo(
            environment=runner.environment,
            settings=runner.settings,
            selection=selection,
            sources=runner.sources,
            suite=suite,
        )
        with RunWriter(folder, info, force=force, resume=resume) as writer:
            try:
                runner.sweep(writer)
            except KeyboardInterrupt as interrupt:
                interrupt.add_note(f"Finished cases are stored; go on with --resume --out {shlex.quote(str(folder))}")
                raise
            run = writer.run()
            comparison = compare(earlier, run, strict=strict, **tolerances) if earlier else None
            return _conclude(run, folder, strict, comparison)


def model(
    name: str, *, out: Path | None, force: bool, resume: bool, engine: str = "transformers",
    budget: float | None = None, **options: Any,
) -> int:  # fmt: skip
    from fabench.models.loading import SHAPES, has_random_weights  # loads torch and transformers
    from fabench.models.plan import model_suite
    from fabench.models.serving_plan import serving_suite

    serving = {key: options.pop(key, None) for key in ("loads", "trace", "requests", "engine_args")}
    if engine == "vllm":
        keys = ("lengths", "kernels", "baseline", "dtype", "rounds", "min_speedup")
        suite = serving_suite(name, **serving, **{key: options[key] for key in keys})
    else:
        suite = model_suite(name, **options)
    suite = suite.model_copy(update={"model_budget_s": budget})
    if name not in SHAPES and has_random_weights(name):
        _remark(f"{name} has no weights, so the model gets random ones")
    return sweep(suite, Selection(), out=out, force=force, resume=resume, device=options["device"])


def gate(folder: Path, suite: str | None, strict: bool = False) -> int:
    run = _read(folder)
    if suite is not None:
        other = load_suite(suite)
        run = run.under(run.suite.with_gates_of(other))
        if absent := set(other.cases) - set(run.suite.cases):
            _remark(f"warning: the run lacks {len(absent)} of the cases of {suite}; gates judge the run's own cases")
        baselines = {workload.name: workload.baseline for workload in run.suite.workloads}
        for workload in other.workloads:
            if workload.gates and workload.baseline != (own := baselines[workload.name]):
                _remark(f"warning: {workload.name}'s speedups are over the run's {own}, not {workload.baseline}")
    verdict = judge(run, strict)
    terminal.print_verdict(verdict, Console())
    return verdict.exit_code


def compare_runs(
    old: Path, new: Path, speed_tolerance: float, error_tolerance: float, out: Path | None, strict: bool = False
) -> int:
    return _conclude_comparison(compare(_read(old), _read(new), speed_tolerance, error_tolerance, strict), out)


def ab(
    file: str,
    old: str,
    new: str | None,
    *,
    only: str | None,
    kernels: Sequence[str],
    out: Path | None,
    force: bool,
    device: str | None,
    speed_tolerance: float | None,
    error_tolerance: float,
    strict: bool,
    no_profile: bool,
) -> int:
    from fabench.runner.ab import SIDES, AbRun

    selection = Selection(only=only, profile=False)
    if out:
        check_replaceable(out, COMPARISON_FILES)
        for side in SIDES:
            check_free(out / side, force)
    with AbRun(file, old, new, kernels) as both:
        chosen_cases(both.suite, selection)
        for remark in both.remarks:
            _remark(f"warning: {remark}")
        before, after, tolerance = both.run(selection, device, speed_tolerance, out, force, profile=not no_profile)
    return _conclude_comparison(compare(before, after, tolerance, error_tolerance, strict), out)


def _conclude_comparison(comparison: Comparison, out: Path | None) -> int:
    if out:
        from fabench.report.folder import write_comparison

        write_comparison(comparison, out)
        _remark(f"The comparison is in {out}")
    terminal.print_comparison(comparison, Console())
    return comparison.exit_code


def report(folders: Sequence[Path]) -> int:
    *history, run = map(_read, folders)
    assert run.folder is not None
    _publish(run, judge(run), run.folder, None, history)
    return Exit.OK


def merge(folders: Sequence[Path], out: Path, force: bool, strict: bool = False) -> int:
    return _conclude(merge_runs(folders, out, force=force), out, strict)


def ncu(file: Path, as_json: bool) -> int:
    launches = read_report(file)
    for warning in launches.warnings:
        _remark(f"warning: {warning}")
    if as_json:
        print(to_json(launches))
    else:
        terminal.print_launches(launches, Console())
    return Exit.OK


def capture(
    model: str, text: Path, out: Path, *, layer: int | None, tokens: int, device: str | None, force: bool
) -> int:
    from fabench.models.capture import capture_qkv  # loads torch and transformers

    keys = capture_qkv(model, text, out, layer=layer, tokens=tokens, device=device, force=force)
    _remark(f"Q, K and V are in {out}. A suite beside it takes `inputs: {{file: {out.name}}}` with these case keys:")
    print("{" + ", ".join(f"{key}: {value}" for key, value in keys.items()) + "}")
    _remark("For decode, add {op: decode, batch: 64, ragged: true}: each sequence then ends at a token of its own.")
    return Exit.OK


def chosen_cases(suite: Suite, selection: Selection) -> list[Case]:
    if cases := selection.cases(suite):
        return cases
    if count := len(Selection(only=selection.only).cases(suite)):
        raise FabenchError(f"--shard {selection.shards[0]}/{selection.shard_count} is empty: there are {count} cases")
    example = suite.cases[0].case_id
    raise FabenchError(
        f"--only {selection.only!r} is in no case id; they look like {example}, and --dry-run lists them"
    )


def default_folder(name: str, selection: Selection) -> Path:
    name = re.sub(r"[^\w]+", "-", name)[:50].strip("-") or "suite"
    shard = f"-shard{selection.shards[0]}" if selection.shard_count > 1 else ""
    return Path("reports", f"{name}-{datetime.now():%Y%m%d-%H%M%S}{shard}")


def _read(folder: Path) -> Run:
    run = read_run(folder)
    if not run.finished:
        _remark(f"warning: {folder} is unfinished; `fabench sweep --resume` finishes it")
    return run


def _conclude(run: Run, folder: Path, strict: bool, comparison: Comparison | None = None) -> int:
    verdict = judge(run, strict)
    _publish(run, verdict, folder, comparison)
    return worst(verdict.exit_code, comparison.exit_code if comparison else Exit.OK)


def _publish(
    run: Run, verdict: Verdict, folder: Path, comparison: Comparison | None, history: Sequence[Run] = ()
) -> None:
    from fabench.report.folder import write_reports  # loads matplotlib

    write_csv(run, folder)
    write_reports(run, verdict, folder, comparison=comparison, history=history)
    _remark(f"The run and its reports are in {folder}")
    console = Console()
    terminal.print_run(run, verdict, console)
    if comparison:
        terminal.print_comparison(comparison, console, verdict)


def _remark(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
