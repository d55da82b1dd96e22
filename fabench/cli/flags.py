"""Flags that commands share, and the readers of their values. Like `cli`, it loads little but click."""

import functools
import json
import re
from pathlib import Path
from typing import Any

import click

from fabench.catalogue import KERNELS

PATH = click.Path(path_type=Path)
DTYPE = click.Choice(["bf16", "fp16"], case_sensitive=False)
_CACHED = [name for name, kernel in KERNELS.items() if kernel.cache_format]
MODEL_KERNEL = click.Choice(["fused", "fused-qk8", *_CACHED, "fa3", "sdpa", "vllm-fa3"], case_sensitive=False)


def shard(ctx: click.Context, param: click.Parameter, text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text.replace(" ", ""))
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise click.BadParameter(f"expected K/N with K from 1 to N, such as 1/4; got {text!r}")
    return int(match[1]), int(match[2])


def _device(ctx: click.Context, param: click.Parameter, text: str | None) -> str | None:
    if text is not None and not re.fullmatch(r"cpu|cuda(:[0-9]+)?", text := text.lower()):
        raise click.BadParameter(f"expected cpu, cuda or cuda:N; got {text!r}")
    return text


def _devices(ctx: click.Context, param: click.Parameter, text: str | None) -> str | None:
    if text is None or text.strip().lower() == "all":
        return text and "all"
    names = text.lower().replace(",", " ").split()
    if not names or not all(re.fullmatch(r"cpu|cuda(:[0-9]{1,9})?", name) for name in names):
        raise click.BadParameter(f"expected cpu, cuda or cuda:N, several with commas between, or all; got {text!r}")
    gpus = [int(name.partition(":")[2] or 0) for name in names if name != "cpu"]
    if len(gpus) not in (0, len(names)):
        raise click.BadParameter(f"a CPU and a GPU cannot share a run; got {text!r}")
    if len(set(gpus)) < len(gpus):
        raise click.BadParameter(f"two workers on one GPU would spoil each other's times; got {text!r}")
    return ",".join(names)


def tolerance(ctx: click.Context, param: click.Parameter, text: str | None) -> float | None:
    from fabench.suite.scalars import number

    if text is None:
        return None
    try:
        share = number(text, percent=1)
    except ValueError:
        share = -1
    # A bare 3 is far likelier to mean 3% than 300%, which would let every slowdown through.
    if share < 0 or (param.name == "speed_tolerance" and share >= 1):
        raise click.BadParameter(f"expected a share such as 0.03 or 3%; got {text!r}")
    return share


def tokens(ctx: click.Context, param: click.Parameter, text: str) -> int:
    from fabench.suite.scalars import integer

    try:
        return integer(text, minimum=1)
    except ValueError:
        raise click.BadParameter(f"expected a length such as 2048 or 2K; got {text!r}") from None


def lengths(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> list[int]:
    return [tokens(ctx, param, text) for text in texts]


def loads(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> list[tuple[int, ...]]:
    found = []
    for text in texts:
        if not (match := re.fullmatch(r"(?:([^xX+]+)[xX])?([^xX+]+)\+([^xX+]+)", text.replace(" ", ""))):
            raise click.BadParameter(f"expected requests, prompt and new tokens, such as 16x8K+128; got {text!r}")
        found.append(tuple(tokens(ctx, param, part) for part in match.groups("1")))
    return found


def json_object(ctx: click.Context, param: click.Parameter, text: str | None) -> dict[str, Any]:
    try:
        value = json.loads(text or "{}")
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise click.BadParameter(f'expected a JSON object such as {{"enforce_eager": true}}; got {text!r:.200}')
    return value


def context(ctx: click.Context, param: click.Parameter, text: str | None) -> int | None:
    return None if text is None else tokens(ctx, param, text)


def percent(ctx: click.Context, param: click.Parameter, text: str) -> float:
    from fabench.suite.scalars import number

    try:
        return number(text, percent=100)
    except ValueError:
        raise click.BadParameter(f"expected a percentage such as 0.5 or 0.5%; got {text!r}") from None


def check_resume(options: dict[str, Any]) -> None:
    if options["resume"] and options["out"] is None:
        raise click.UsageError("--resume needs --out, the folder of the run to finish")
    if options["resume"] and options["force"]:
        raise click.UsageError("--resume finishes a run and --force replaces it; give one of them")


def _only_value(ctx: click.Context, param: click.Parameter, values: tuple[str | Path, ...]) -> str | Path | None:
    if len(set(values)) > 1:
        raise click.BadParameter(f"takes one value, but got {' and '.join(map(str, values))}; run the command for each")
    return values[0] if values else None


# For a flag that says what is judged. click keeps the last of several values, so the others would pass unseen.
single = functools.partial(click.option, multiple=True, callback=_only_value)

out = click.option("--out", type=PATH, metavar="DIR", help="The run folder.  [default: reports/<suite>-<time>]")
only = single("--only", metavar="TEXT", help="Only the cases whose id holds TEXT; sweep --dry-run shows the ids.")
resume = click.option("--resume", is_flag=True, help="Finish the run in --out.")
device = click.option(
    "--device", metavar="NAME", callback=_device, help="cpu, cuda or cuda:N.  [default: cuda if present]"
)
devices = click.option(
    "--device",
    metavar="NAMES",
    callback=_devices,
    help="cpu, cuda or cuda:N; several, as cuda:0,cuda:1; or all.  [default: cuda if present; under Ray, all]",
)
executor = click.option(
    "--executor",
    type=click.Choice(["local", "ray"], case_sensitive=False),
    default="local",
    show_default=True,
    help="This machine, or the Ray cluster at RAY_ADDRESS; without that, a local one.",
)
force = click.option("--force", is_flag=True, help="Replace the run in --out. Other files there stay.")
strict = click.option("--strict", is_flag=True, help="A skipped gate, a missing peer and an unsupported case fail too.")
kernels = click.option(
    "--kernel",
    "kernels",
    multiple=True,
    metavar="NAME",
    help="Add to every workload a built-in kernel, or yours as NAME=file.py:function; repeatable.",
)
speed_tolerance = click.option(
    "--speed-tolerance",
    default="0.03",
    show_default=True,
    metavar="SHARE",
    callback=tolerance,
    help="Slowdown that is no regression.",
)
error_tolerance = click.option(
    "--error-tolerance",
    default="0.1",
    show_default=True,
    metavar="SHARE",
    callback=tolerance,
    help="Rise in error that is no regression.",
)
