"""The machine and the software of a run, for run.json."""

import hashlib
import importlib.metadata
import importlib.util
import json
import platform
from typing import Any

import torch
import triton

from fabench import ncu
from fabench.check.peaks import peak_tflops
from fabench.measure.telemetry import Nvml
from fabench.results import Environment
from fabench.runner.sources import git_commit


def open_nvml(device: torch.device) -> Nvml:
    return Nvml(str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None)


_PEER_PACKAGES = {"vllm": "vllm", "fa4": "flash-attn-4", "flashinfer": "flashinfer-python"}


def describe_machine(device: torch.device, nvml: Nvml) -> Environment:
    fa3_version, fa3_source = _fa3_origin()
    profiler = ncu.find_ncu()
    versions = {
        "fabench": _installed_version("fabench"),
        "python": platform.python_version(),
        "torch": torch.__version__,
        "triton": triton.__version__,
        "cuda": torch.version.cuda,
        "cudnn": torch.backends.cudnn.version() if device.type == "cuda" else None,
        "fa3": fa3_version,
        **{peer: _installed_version(package) for peer, package in _PEER_PACKAGES.items()},
        "ncu": ncu.ncu_version(profiler) if profiler else None,
    }
    return Environment(
        versions={name: str(version) for name, version in versions.items() if version},
        fa3_source=fa3_source,
        git_commit=git_commit(),
        **(_gpu(device, nvml) if device.type == "cuda" else {"device": "cpu"}),
    )


def _gpu(device: torch.device, nvml: Nvml) -> dict[str, Any]:
    gpu = torch.cuda.get_device_properties(device)
    capability = f"{gpu.major}.{gpu.minor}"
    limits = nvml.limits()
    # Without NVML, newer versions of PyTorch know the same figures, in kHz.
    sm_mhz = limits.sm_clock_mhz or getattr(gpu, "clock_rate", 0) / 1e3
    memory_mhz = limits.memory_clock_mhz or getattr(gpu, "memory_clock_rate", 0) / 1e3
    bus_bits = limits.bus_bits or getattr(gpu, "memory_bus_width", 0)
    return {
        "device": "cuda",
        "gpu": gpu.name,
        "card": hashlib.sha256(str(gpu.uuid).encode()).hexdigest()[:12],
        "exclusive": nvml.is_exclusive(),
        "capability": capability,
        "sm_count": gpu.multi_processor_count,
        "memory_mib": gpu.total_memory / 2**20,
        "l2_mib": gpu.L2_cache_size / 2**20,
        "peak_hbm_gbps": 2 * memory_mhz * bus_bits / 8 / 1e3 or None,
        "peak_tflops": peak_tflops(gpu.name, gpu.multi_processor_count, sm_mhz),
        "power_limit_w": limits.power_w,
        "driver": nvml.driver(),
    }


def _installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _fa3_origin() -> tuple[str | None, str | None]:
    """FA3's version and the package that provides it, without importing it."""
    spec = importlib.util.find_spec("flash_attn_interface") or importlib.util.find_spec("flash_attn_3")
    if spec is None:
        return None, None
    for package in importlib.metadata.distributions():
        if spec.name in (package.read_text("top_level.txt") or "").split():
            commit = json.loads(package.read_text("direct_url.json") or "{}").get("vcs_info", {}).get("commit_id")
            return package.version, f"{package.name} {package.version}" + (f" at {commit}" if commit else "")
    return None, f"{spec.origin or spec.name}, of no installed package"
