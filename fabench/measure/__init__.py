"""Timing, energy and telemetry. `rounds`, `energy` and `telemetry` never import torch."""
