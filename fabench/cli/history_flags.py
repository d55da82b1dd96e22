"""The flags of `fabench history`. Like `program`, it loads little but click."""

from typing import Any

import click

from fabench.cli import flags


@click.command()
@click.argument("suite")
@click.argument("commits", metavar="A..B")
@click.option("--out", type=flags.PATH, metavar="DIR", required=True, help="Keeps the measurements, and gets the page.")
@flags.only
@flags.kernels
@click.option(
    "--samples",
    type=click.IntRange(1),
    default=8,
    show_default=True,
    metavar="N",
    help="Commits to measure at even distances. A change that is undone between two of them is not seen.",
)
@click.option(
    "--speed-tolerance",
    metavar="SHARE",
    callback=flags.tolerance,
    help="Change that is no step.  [default: 0.005; on a CPU 0.05]",
)
@flags.strict
@click.option("--retry", is_flag=True, help="Measure again the commits that failed, and times that were too uncertain.")
@click.option("--force", is_flag=True, help="Discard the measurements in --out.")
@flags.device
@click.option("--json", "as_json", is_flag=True, help="Print the steps and every point as JSON instead.")
def history(suite: str, commits: str, **options: Any) -> int:
    """Find the commits that made each case slower or faster.

    A..B is a range of the git repository that holds SUITE, such as v1.2..main. The same command goes on after a kill,
    and later measures the new commits. Exits 1 if a slowdown still stands at B.
    """
    from fabench.cli.history import trace_history

    return trace_history(suite, commits, **options)
