"""`fabench check`, from its parsed flags to its exit code."""

import sys
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from fabench.check.features import read_combinations
from fabench.check.scope import Scope
from fabench.errors import FabenchError, unknown_name
from fabench.report import terminal
from fabench.report.checkup import CheckupReport
from fabench.report.junit import render_junit
from fabench.report.markdown import render_markdown
from fabench.results import write_file, writing
from fabench.results.ownership import check_replaceable
from fabench.runner.checking import Checker
from fabench.suite import BUILTIN_KERNELS, KernelSpec, scalars
from fabench.suite.case import Dtype
from fabench.suite.model import Precision


def check_kernel(
    kernel: str,
    *,
    ops: Sequence[str],
    dtypes: Sequence[Dtype],
    head_dims: Sequence[int],
    precision: Precision | None,
    plan: str | None,
    prepare: str | None,
    mask: str | None,
    score: str | None,
    skip: Sequence[str],
    full: bool,
    seed: int,
    only: str | None,
    timeout: float,
    device: str | None,
    as_json: bool,
    out: Path | None,
) -> int:
    functions = {"--plan": plan, "--prepare": prepare, "--mask": mask, "--score": score}
    for flag, name in functions.items():
        try:
            if name is not None:
                scalars.function(name)
        except ValueError as error:
            raise FabenchError(f"{flag} {name}: {error}") from None
    spec, skipped = _spec(kernel, plan, prepare, precision), read_combinations(skip)
    if out:
        with writing(out):  # first, so that a path that cannot be written costs no check
            out.mkdir(parents=True, exist_ok=True)
        check_replaceable(out, ["check.xml", "check.md"])
        if (out / "check.json").exists() and not (out / "check.md").exists():
            raise FabenchError(f"the findings would replace {out / 'check.json'}, which fabench did not write")
    dtypes, head_dims = tuple(dict.fromkeys(dtypes)), tuple(dict.fromkeys(head_dims))
    scope = Scope(tuple(dict.fromkeys(ops)), dtypes or Scope.dtypes, head_dims, full, only, seed, skipped, mask, score)
    checkup = Checker(spec, scope, device, timeout).run()

    typed = [*functions.items(), ("--precision", precision), ("--seed", seed), ("--device", device)]
    flags = [str(word) for pair in typed if pair[1] for word in pair]
    report = CheckupReport(checkup, ["fabench", "check", kernel, *flags])
    if as_json:
        print(report.json())
    else:
        terminal.print_document(report.document(), Console())
    if out:
        write_file(out / "check.xml", render_junit(f"check {kernel}", list(report.checks())))
        write_file(out / "check.json", report.json() + "\n")
        write_file(out / "check.md", render_markdown(report.document(), "check.json"))
        print(f"The findings are in {out}", file=sys.stderr)
    return checkup.exit_code


def _spec(kernel: str, plan: str | None, prepare: str | None, precision: Precision | None) -> KernelSpec:
    if kernel.lower() in BUILTIN_KERNELS:
        if plan or prepare or precision:
            raise FabenchError(f"--plan, --prepare and --precision describe a function of your own, not {kernel}")
        return KernelSpec(name=kernel.lower(), use=kernel.lower())
    if ":" not in kernel:
        hint = f"name its function too, as in {kernel}:attend"
        raise FabenchError(hint if kernel.endswith(".py") else unknown_name("kernel", kernel, BUILTIN_KERNELS))
    try:
        keys = {"plan": plan, "prepare": prepare, "precision": precision, "relative_to": "cwd"}
        return KernelSpec.model_validate({"name": kernel, "call": scalars.function(kernel), **keys})
    except ValueError as error:
        raise FabenchError(f"{kernel}: {error}") from None
