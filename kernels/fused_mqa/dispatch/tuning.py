"""The table of settings that `fabench tune` writes and FUSED_MQA_TUNING names."""

import functools
import json
import warnings
from pathlib import Path

import torch

from fused_mqa.call.problem import Problem
from fused_mqa.call.storage import E4M3
from fused_mqa.common.compat import getenv
from fused_mqa.common.integers import next_power_of_2
from fused_mqa.config import KernelConfig, UnsupportedError
from fused_mqa.decode.tiling import visible_keys

FORMAT_VERSION = 1
# By `fp8` and `qk_int8`.
_PRECISIONS = {(False, False): "", (False, True): "qk8", (True, False): "fp8", (True, True): "int8"}
_MASKS = {(-1, -1): "", (-1, 0): "causal"}

table_file = functools.partial(getenv, "FUSED_MQA_TUNING")


def key_for(problem: Problem, kernel: str, path: str) -> str:
    """Calls with one key share an entry. The batch and both lengths round up to a power of two."""
    options = problem.options
    if kernel != "prefill":
        assert problem.cache
        keys = visible_keys(problem, problem.max_q)
        stored = problem.format.name if problem.format else "fp8" * (problem.k.dtype == E4M3)
        traits = [stored, "paged" * (problem.cache.page_table is not None)]
    else:
        keys, precision = problem.max_k, _PRECISIONS[options.fp8, options.qk_int8]
        traits = [precision, _MASKS.get(options.window_size, "window"), "packed" * (problem.packing is not None)]
        traits.append("paged" * (problem.page_size > 0))
    batch, q_len, k_len = map(next_power_of_2, (problem.sequences, problem.max_q, keys))
    words = " ".join([kernel, path, str(problem.q.dtype).removeprefix("torch."), *filter(None, traits)])
    widths = f"{problem.head_dim}:{problem.v_dim}" if problem.v_dim != problem.head_dim else problem.head_dim
    return f"{words} heads={problem.heads}/{problem.kv_heads}x{widths} batch={batch} q={q_len} k={k_len}"


def table_for(wanted: KernelConfig | None) -> str | None:
    """The table's file, unless the caller chose any setting but the path."""
    return table_file() if wanted is None or wanted.given().keys() <= {"path"} else None


def entry_for(file: str, problem: Problem, kernel: str, path: str) -> KernelConfig | None:
    return _entries(file, problem.k.device).get(key_for(problem, kernel, path))


@functools.cache
def _entries(file: str, device: torch.device) -> dict[str, KernelConfig]:
    try:
        table = json.loads(Path(file).expanduser().read_bytes())
        if table["format_version"] != FORMAT_VERSION:
            raise ValueError(f"it has format version {table['format_version']}; upgrade fused_mqa")
        entries = {key: KernelConfig(**entry["config"]) for key, entry in table["entries"].items()}
        tuned_on = table["gpu"]
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UnsupportedError(f"FUSED_MQA_TUNING={file} is no table from `fabench tune`: {cause}") from None
    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else None
    if tuned_on != gpu:
        warnings.warn(
            f"FUSED_MQA_TUNING={file} is for {tuned_on or 'a CPU'}, not {gpu or 'a CPU'}; ignored", stacklevel=1
        )
        return {}
    return entries
