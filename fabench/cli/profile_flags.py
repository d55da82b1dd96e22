"""The flags of `fabench profile`. Like `program`, it loads little but click."""

from typing import Any

import click

from fabench.cli import flags


@click.command()
@click.argument("suite")
@flags.only
@click.option(
    "--kernel",
    "kernels",
    multiple=True,
    metavar="NAME",
    help="Only this one beside the baseline: the suite's, a built-in one, or NAME=file.py:function; repeatable.",
)
@click.option("--baseline", metavar="NAME", help="Show every kernel beside this one.")
@click.option(
    "--out",
    type=flags.PATH,
    metavar="DIR",
    help="Gets the page, the timelines and ncu's reports.  [default: reports/<suite>-profile-<time>]",
)
@flags.force
@flags.device
@click.option("--json", "as_json", is_flag=True, help="Print every launch, line and diagnosis as JSON instead.")
def profile(suite: str, **options: Any) -> int:
    """Say why a kernel takes its time, launch by launch and line by line.

    Times the chosen cases of SUITE on a GPU, and profiles each kernel beside the baseline. Judges no gate.
    """
    from fabench.cli.profile import profile_suite

    return profile_suite(suite, **options)
