"""The names that a suite may use, from the catalogue."""

from fabench.catalogue import FIGURES, KERNELS

BUILTIN_KERNELS = tuple(KERNELS)
METRICS = {name: metric.better for name, metric in FIGURES.items()}
SPEEDUP_METRICS = tuple(name for name, metric in FIGURES.items() if metric.source == "speedup")
PROFILE_METRICS = tuple(name for name, metric in FIGURES.items() if metric.source == "profile")
ERROR_METRICS = tuple(name for name, metric in FIGURES.items() if metric.source == "check" and "error" in metric.unit)
