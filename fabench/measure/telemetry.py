"""What NVML says about the GPU. It is only ever read, and a figure that it withholds is None."""

import statistics
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import pynvml

# NVML's clock event reasons that mean "slower than it could be", by bit. Idling is not one.
_THROTTLE_REASONS = {
    0x02: "application_clocks",
    0x04: "power_cap",
    0x08: "hardware_slowdown",
    0x10: "sync_boost",
    0x20: "thermal",
    0x40: "hardware_thermal",
    0x80: "power_brake",
}


class Reading(NamedTuple):
    sm_clock_mhz: float | None
    memory_clock_mhz: float | None
    power_w: float | None
    temperature_c: float | None
    throttle_bits: int


class Limits(NamedTuple):
    sm_clock_mhz: float | None
    memory_clock_mhz: float | None
    bus_bits: int | None
    power_w: float | None


class Nvml:
    """Finds the GPU by UUID, since CUDA_VISIBLE_DEVICES renumbers CUDA's devices and not NVML's."""

    def __init__(self, uuid: str | None) -> None:
        self._handle = None
        if uuid is not None:
            with suppress(pynvml.NVMLError):
                pynvml.nvmlInit()
                self._handle = pynvml.nvmlDeviceGetHandleByUUID(uuid if uuid.startswith("GPU-") else f"GPU-{uuid}")

    @property
    def present(self) -> bool:
        return self._handle is not None

    def read(self) -> Reading:
        return Reading(
            sm_clock_mhz=self._ask(pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_SM),
            memory_clock_mhz=self._ask(pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_MEM),
            power_w=_watts(self._ask(pynvml.nvmlDeviceGetPowerUsage)),
            temperature_c=self._ask(pynvml.nvmlDeviceGetTemperature, pynvml.NVML_TEMPERATURE_GPU),
            throttle_bits=self._ask(pynvml.nvmlDeviceGetCurrentClocksEventReasons) or 0,
        )

    def utilisation_pct(self) -> float | None:
        rates = self._ask(pynvml.nvmlDeviceGetUtilizationRates)
        return None if rates is None else rates.gpu

    def energy_mj(self) -> float | None:
        """Of the whole board, since the driver was loaded."""
        return self._ask(pynvml.nvmlDeviceGetTotalEnergyConsumption)

    def limits(self) -> Limits:
        return Limits(
            sm_clock_mhz=self._ask(pynvml.nvmlDeviceGetMaxClockInfo, pynvml.NVML_CLOCK_SM),
            memory_clock_mhz=self._ask(pynvml.nvmlDeviceGetMaxClockInfo, pynvml.NVML_CLOCK_MEM),
            bus_bits=self._ask(pynvml.nvmlDeviceGetMemoryBusWidth),
            power_w=_watts(self._ask(pynvml.nvmlDeviceGetEnforcedPowerLimit)),
        )

    def is_exclusive(self) -> bool:
        return self._ask(pynvml.nvmlDeviceGetComputeMode) == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS

    def driver(self) -> str | None:
        return self._ask(lambda _: pynvml.nvmlSystemGetDriverVersion())

    def _ask(self, query: Callable[..., Any], *arguments: Any) -> Any:
        if self._handle is not None:
            with suppress(pynvml.NVMLError):
                return query(self._handle, *arguments)
        return None


def summarise(readings: Sequence[Reading]) -> dict[str, Any]:
    """The record's fields: the median of each figure, and every throttle reason that was seen."""
    figures: dict[str, Any] = {}
    for name in ("sm_clock_mhz", "memory_clock_mhz", "power_w", "temperature_c"):
        values = [value for reading in readings if (value := getattr(reading, name)) is not None]
        figures[name] = statistics.median(values) if values else None
    figures["throttle_reasons"] = tuple(
        name for bit, name in _THROTTLE_REASONS.items() if any(reading.throttle_bits & bit for reading in readings)
    )
    return figures


def _watts(milliwatts: int | None) -> float | None:
    return None if milliwatts is None else milliwatts / 1e3
