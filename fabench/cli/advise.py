"""`fabench advise`. Like `program`, it loads little but click until it runs."""

from typing import Any

import click

from fabench.cli import flags
from fabench.errors import Exit

KERNELS = (
    *("fused", "fused-fp8", "fused-kv8", "fused-k8v4", "fused-kv4"),
    *("vllm-fa3", "vllm-fa3-fp8", "fa3", "fa3-fp8", "flashinfer", "fa4", "flashmla", "flashmla-fp8"),
)


def _error(ctx: click.Context, param: click.Parameter, text: str) -> float:
    """A bare 5 is far likelier to mean 5% than 500%, which would admit every format."""
    if not 0 < (share := flags.tolerance(ctx, param, text) or 0) < 1:
        raise click.BadParameter(f"expected a share between 0 and 1, such as 0.05 or 5%; got {text!r}")
    return share


@click.command()
@click.argument("model")
@flags.single("--trace", metavar="FILE", help="Your requests.  [default: a built-in mix]")
@click.option("--trace-columns", nargs=2, metavar="PROMPT OUTPUT", help="The trace's columns of token counts.")
@click.option("--tp", type=click.IntRange(1), default=1, metavar="N", help="GPUs that share the model.  [default: 1]")
@click.option(
    "--max-error",
    default="0.05",
    show_default=True,
    metavar="SHARE",
    callback=_error,
    help="Relative error that the second recommendation may have.",
)
@click.option("--prefix-caching", is_flag=True, help="Skip what an earlier prompt has cached, by the trace's hashes.")
@click.option(
    "--token-budget", default="8K", show_default=True, metavar="N", callback=flags.tokens, help="Most tokens in a step."
)
@click.option(
    "--max-requests",
    type=click.IntRange(1, 1024),
    metavar="N",
    help="Most requests in a step.  [default: as many as hold 512K tokens, up to 256]",
)
@click.option(
    "--steps",
    type=click.IntRange(6, 200),
    default=12,
    show_default=True,
    metavar="N",
    help="How many to draw and time.",
)
@click.option(
    "--kernel",
    "kernels",
    multiple=True,
    type=click.Choice(KERNELS, case_sensitive=False),
    metavar="NAME",
    help="Only this one beside fused; repeatable.  [default: all that are installed]",
)
@click.option("--dry-run", is_flag=True, help="Print the suite and stop. Needs no GPU.")
@flags.out
@flags.force
@flags.resume
@flags.device
def advise(dry_run: bool, **options: Any) -> int:
    """Find the best attention kernel and cache format for a model and its traffic.

    MODEL is a config.json, its folder, a name on the Hugging Face hub, or llama3-8b. Its weights are not needed.
    """
    flags.check_resume(options)
    if not options["trace"] and (options["trace"] == "" or options["trace_columns"] or options["prefix_caching"]):
        raise click.UsageError("--trace needs a file, and --trace-columns and --prefix-caching need --trace")
    if len(set(options["trace_columns"] or "ab")) < 2:
        raise click.UsageError("--trace-columns needs two different names")

    from fabench.advisor.planning import Question, plan
    from fabench.cli import commands
    from fabench.suite import Selection

    where = {key: options.pop(key) for key in ("out", "force", "resume", "device")}
    text, suite = plan(Question(**options))
    if not dry_run:
        return commands.sweep(suite, Selection(), **where)
    click.echo(text, nl=False)
    click.echo(f"{suite.name}: {len(suite.cases)} cases", err=True)
    return Exit.OK
