"""The flags of `fabench check`. Like `program`, it loads little but click."""

from typing import Any

import click

from fabench.catalogue.ops import ATTENTION_OPS
from fabench.cli import flags


@click.command()
@click.argument("kernel")
@click.option(
    "--op",
    "ops",
    multiple=True,
    default=["prefill"],
    show_default=True,
    type=click.Choice(ATTENTION_OPS, case_sensitive=False),
    help="Repeatable.",
)
@click.option("--dtype", "dtypes", multiple=True, type=flags.DTYPE, help="Repeatable.  [default: both]")
@click.option(
    "--head-dim",
    "head_dims",
    multiple=True,
    type=click.IntRange(8, 1024),
    metavar="N",
    help="Repeatable.  [default: 128, with a few cases of other widths]",
)
@click.option(
    "--precision",
    type=click.Choice(["fp16", "bf16", "fp8"], case_sensitive=False),
    help="What your function computes in.  [default: the dtype]",
)
@click.option("--plan", metavar="FUNCTION", help="Gives the call's keywords from shapes and lengths, as in a suite.")
@click.option("--prepare", metavar="FUNCTION", help="Run on q, k and v first, as a suite's `prepare` is.")
@flags.single("--mask", metavar="FUNCTION", help="A FlexAttention mask_mod, which every case then has.")
@flags.single("--score", metavar="FUNCTION", help="A FlexAttention score_mod, which every case then has.")
@click.option(
    "--skip", multiple=True, metavar="FEATURE", help="Leave out every case with this feature, or with A+B; repeatable."
)
@click.option("--full", is_flag=True, help="More lengths, groups, widths, windows and pages, and each pair apart.")
@click.option("--seed", type=click.IntRange(0, 2**32), default=0, metavar="N", help="Of the inputs.  [default: 0]")
@flags.single("--only", metavar="TEXT", help="Only the cases whose id holds TEXT; --json shows the ids.")
@click.option(
    "--timeout",
    type=click.FloatRange(0, min_open=True),
    default=300,
    metavar="SECONDS",
    help="Limit for one case.  [default: 300]",
)
@flags.device
@click.option("--json", "as_json", is_flag=True, help="Print every case as JSON instead.")
@click.option("--out", type=flags.PATH, metavar="DIR", help="Also write the findings as JUnit, JSON and Markdown.")
def check(kernel: str, **options: Any) -> int:
    """Test a kernel on edge cases, without timing it.

    KERNEL is a built-in name, file.py:function or module:function. Exits 1 if it is wrong, and 2 if no hard case ran.
    """
    from fabench.cli.check import check_kernel

    return check_kernel(kernel, **options)
