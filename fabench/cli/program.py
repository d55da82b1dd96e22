"""The command line: parse flags, call one function, set the exit code.

Each command imports its work when it runs, so that `--help` loads click and little else.
"""

import io
import sys
import traceback
from pathlib import Path
from typing import Any

import click

from fabench.cli import flags
from fabench.cli.advise import advise
from fabench.cli.check_flags import check
from fabench.cli.history_flags import history
from fabench.cli.profile_flags import profile
from fabench.errors import Exit, FabenchError
from fabench.lifetime import sigterm_unwinds, terminated


class _Commands(click.Group):
    """Gives every way of failing its own exit code, so that CI can tell a failed gate from a broken run."""

    def invoke(self, ctx: click.Context) -> None:
        try:
            with sigterm_unwinds():
                code = super().invoke(ctx) or Exit.OK
        except (click.ClickException, click.exceptions.Exit, BrokenPipeError):
            raise
        except FabenchError as error:
            click.echo(f"error: {error}", err=True)
            code = Exit.COULD_NOT_RUN
        except KeyboardInterrupt as interrupt:
            click.echo(" ".join(["\ninterrupted.", *getattr(interrupt, "__notes__", ())]), err=True)
            code = Exit.TERMINATED if terminated.is_set() else Exit.INTERRUPTED
        except Exception:
            traceback.print_exc()
            click.echo("error: this is a bug in fabench; please report it with the lines above", err=True)
            code = Exit.BUG
        sys.exit(int(code))


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="fabench")
def main() -> None:
    """Benchmark, profile and gate fused attention kernels.

    Start with `fabench sweep smoke`, which runs on any machine.

    \b
    Exit codes:
      0    your kernels ran and were checked, and every gate holds
      1    a gate failed, a regression, or a kernel was wrong, crashed or hung
      2    could not run: usage, suite, machine, build, a kernel that never ran, a missing shard
      3    a bug in fabench
      4    could not tell: the times are too uncertain to rule out a slowdown
      130  interrupted; 143 after SIGTERM
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a suite's names may lie outside the locale


@main.command()
@click.argument("suite")
@flags.out
@flags.force
@flags.resume
@flags.only
@click.option("--dry-run", is_flag=True, help="Print one line per case and stop. Needs no GPU.")
@click.option("--no-profile", is_flag=True, help="Profile nothing, not even the worst losses.")
@click.option("--baseline", metavar="NAME", help="Measure speedups over this kernel in every workload.")
@flags.kernels
@flags.single("--against", type=flags.PATH, metavar="RUN", help="Also judge regressions from this earlier run.")
@flags.speed_tolerance
@flags.error_tolerance
@click.option("--shard", default="1/1", metavar="K/N", callback=flags.shard, help="Only part K of N, counted from 1.")
@flags.strict
@flags.devices
@flags.executor
@click.pass_context
def sweep(
    ctx: click.Context,
    suite: str,
    baseline: str | None,
    kernels: tuple[str, ...],
    only: str | None,
    shard: tuple[int, int],
    no_profile: bool,
    dry_run: bool,
    **options: Any,
) -> int:
    """Measure a suite, judge its gates and write the run folder.

    SUITE is a YAML file or the name of a bundled suite, such as smoke or h100.
    """
    flags.check_resume(options)
    sources = {ctx.get_parameter_source(name) for name in ("speed_tolerance", "error_tolerance")}
    if options["against"] is None and sources != {click.core.ParameterSource.DEFAULT}:
        raise click.UsageError("--speed-tolerance and --error-tolerance need --against")

    from fabench.cli import commands
    from fabench.suite import Selection, load_suite

    loaded = load_suite(suite, baseline, kernels)
    selection = Selection(only=only, shards=(shard[0],), shard_count=shard[1], profile=not no_profile)
    return commands.dry_run(loaded, selection) if dry_run else commands.sweep(loaded, selection, **options)


main.add_command(check)
main.add_command(profile)
main.add_command(advise)


@main.command()
@click.argument("name")
@click.option(
    "--engine",
    type=click.Choice(["transformers", "vllm"], case_sensitive=False),
    default="transformers",
    show_default=True,
)
@click.option(
    "--length",
    "lengths",
    multiple=True,
    metavar="N",
    callback=flags.lengths,
    help="Tokens of a prompt; repeatable.  [default: 4K, 32K and 128K, as far as the model goes; vLLM: 4K and 64K]",
)
@click.option(
    "--load",
    "loads",
    multiple=True,
    metavar="NxP+T",
    callback=flags.loads,
    help="vLLM: N prompts of P tokens, and T new ones each; repeatable.  [default: 1x1K+128 and 16x8K+128]",
)
@flags.single("--trace", type=flags.PATH, metavar="FILE", help="vLLM: serve the first requests of this trace.")
@click.option("--requests", type=click.IntRange(1), metavar="N", help="How many of them.  [default: 32]")
@click.option("--engine-args", metavar="JSON", callback=flags.json_object, help="vLLM: keywords of vllm.LLM.")
@click.option(
    "--kernel",
    "kernels",
    multiple=True,
    type=flags.MODEL_KERNEL,
    help="Beside the baseline; repeatable.  [default: fused and fused-fp8]",
)
@click.option("--baseline", type=flags.MODEL_KERNEL, help="[default: fa3 on a Hopper GPU, else sdpa; vLLM: vllm-fa3]")
@click.option("--dtype", type=flags.DTYPE, default="bf16", show_default=True)
@click.option("--rounds", type=click.IntRange(1), default=6, show_default=True, help="Under 6 give no interval.")
@click.option(
    "--budget",
    type=click.FloatRange(0, 1e6, min_open=True),
    metavar="SECONDS",
    help="A case starts no further round after so long.",
)
@click.option("--min-speedup", type=click.FloatRange(0, 1e6), metavar="X", help="Gate on every speedup.")
@flags.single("--text", type=flags.PATH, metavar="FILE", help="Also measure the perplexity of this UTF-8 text.")
@click.option("--context", metavar="N", callback=flags.context, help="Tokens in each window of --text.  [default: 2K]")
@click.option(
    "--max-rise",
    default="0.1",
    show_default=True,
    metavar="PERCENT",
    callback=flags.percent,
    help="Gate on the perplexity's rise over the baseline's, in 16 bits and int8.",
)
@click.option(
    "--max-fp8-rise",
    default="1",
    show_default=True,
    metavar="PERCENT",
    callback=flags.percent,
    help="The same in FP8 and k8v4.",
)
@flags.out
@flags.force
@flags.resume
@flags.device
@click.pass_context
def model(ctx: click.Context, name: str, **options: Any) -> int:
    """Measure a whole language model under each attention kernel.

    NAME is a Hugging Face name or a folder; or, with random weights, a config.json, llama3-8b or llama3-8b-mqa.
    """
    flags.check_resume(options)
    sources = {ctx.get_parameter_source(name) for name in ("context", "max_rise", "max_fp8_rise")}
    if options["text"] is None and sources != {click.core.ParameterSource.DEFAULT}:
        raise click.UsageError("--context, --max-rise and --max-fp8-rise need --text")
    if options["requests"] and not options["trace"]:
        raise click.UsageError("--requests needs --trace")
    for key, flag, engine in (
        *(("text", "--text", "transformers"), ("loads", "--load", "vllm")),
        *(("trace", "--trace", "vllm"), ("engine_args", "--engine-args", "vllm")),
    ):
        if options[key] and options["engine"] != engine:
            raise click.UsageError(f"{flag} needs --engine {engine}")

    from fabench.cli import commands

    return commands.model(name, **options)


@main.command()
@click.argument("suite")
@click.option(
    "--out", type=flags.PATH, metavar="FILE", default="tuning.json", show_default=True, help="The table to write."
)
@click.option("--force", is_flag=True, help="Replace --out.")
@flags.only
@flags.device
def tune(suite: str, only: str | None, **options: Any) -> int:
    """Search the settings of the fused kernels, and the variants of your own, on a suite's cases.

    fused_mqa uses the table that the environment variable FUSED_MQA_TUNING names.
    """
    from fabench.cli.tune import tune_suite
    from fabench.suite import Selection, load_suite

    return tune_suite(load_suite(suite), Selection(only=only), **options)


@main.command()
@click.argument("run", type=flags.PATH)
@flags.single("--suite", metavar="FILE", help="Take the gates from this suite.")
@flags.strict
def gate(run: Path, suite: str | None, strict: bool) -> int:
    """Judge a stored run again."""
    from fabench.cli import commands

    return commands.gate(run, suite, strict)


@main.command()
@click.argument("old", type=flags.PATH)
@click.argument("new", type=flags.PATH)
@flags.speed_tolerance
@flags.error_tolerance
@click.option("--out", type=flags.PATH, metavar="DIR", help="Also write the comparison as Markdown, HTML and JUnit.")
@flags.strict
def compare(
    old: Path, new: Path, speed_tolerance: float, error_tolerance: float, out: Path | None, strict: bool
) -> int:
    """Find regressions in speed and error between two runs."""
    from fabench.cli import commands

    return commands.compare_runs(old, new, speed_tolerance, error_tolerance, out, strict)


@main.command()
@click.argument("suite")
@click.argument("old")
@click.argument("new", required=False)
@flags.only
@flags.kernels
@click.option(
    "--speed-tolerance",
    metavar="SHARE",
    callback=flags.tolerance,
    help="Slowdown that is no regression.  [default: 0.005; on a CPU 0.05]",
)
@flags.error_tolerance
@flags.strict
@click.option("--out", type=flags.PATH, metavar="DIR", help="Also write both runs, and the comparison's reports.")
@click.option("--force", is_flag=True, help="Replace the runs in --out.")
@click.option("--no-profile", is_flag=True, help="Do not look for what changed in the launches.")
@flags.device
def ab(suite: str, old: str, new: str | None, **options: Any) -> int:
    """Time two revisions of your kernels, or of fused_mqa, in alternation.

    OLD and NEW are revisions of the git repository that holds SUITE, or for a bundled suite of the one that you are
    in. NEW defaults to the working tree.
    """
    if options["force"] and options["out"] is None:
        raise click.UsageError("--force needs --out")

    from fabench.cli import commands

    return commands.ab(suite, old, new, **options)


main.add_command(history)


@main.command()
@click.argument("runs", metavar="RUN...", type=flags.PATH, nargs=-1, required=True)
def report(runs: tuple[Path, ...]) -> int:
    """Rebuild the reports of a run.

    With several runs, the last one's reports gain a plot of the trend.
    """
    from fabench.cli import commands

    return commands.report(runs)


@main.command()
@click.argument("runs", metavar="RUN...", type=flags.PATH, nargs=-1, required=True)
@click.option("--out", type=flags.PATH, metavar="DIR", required=True, help="The folder of the joined run.")
@flags.force
@flags.strict
def merge(runs: tuple[Path, ...], out: Path, force: bool, strict: bool) -> int:
    """Join the shards of one suite, and judge the whole."""
    from fabench.cli import commands

    return commands.merge(runs, out, force, strict)


@main.command()
@click.argument("file", type=flags.PATH)
@click.option("--json", "as_json", is_flag=True, help="Print every metric of every launch, in base units.")
def ncu(file: Path, as_json: bool) -> int:
    """Summarise an Nsight Compute CSV, log or .ncu-rep."""
    from fabench.cli import commands

    return commands.ncu(file, as_json)


@main.command()
@click.argument("model")
@click.option("--text", type=flags.PATH, metavar="FILE", required=True, help="The model's input, in UTF-8.")
@click.option("--out", type=flags.PATH, metavar="FILE", required=True, help="The .safetensors file to write.")
@click.option("--layer", type=int, metavar="N", help="Counted from 0.  [default: the middle one]")
@click.option("--tokens", default="2048", show_default=True, metavar="N", callback=flags.tokens, help="Tokens to read.")
@flags.device
@click.option("--force", is_flag=True, help="Replace --out.")
def capture(model: str, text: Path, out: Path, **options: Any) -> int:
    """Store Q, K and V of a language model, as inputs for a suite.

    MODEL is a Hugging Face name or a folder. Prints the case keys that fit the tensors.
    """
    from fabench.cli import commands

    return commands.capture(model, text, out, **options)


@main.command()
def doctor() -> None:
    """Say what works on this machine, and how to mend the rest."""
    from fabench.cli.doctor import render, run_checks

    click.echo(render(run_checks()))


@main.command()
def schema() -> None:
    """Print the JSON Schema of suites, for editors."""
    from fabench.suite.grammar import json_schema

    click.echo(json_schema())
