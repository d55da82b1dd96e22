"""What spreads a sweep over devices: threads on this machine, or Ray. Each device has a `DeviceRunner` of its own."""

from collections.abc import Sequence
from importlib.util import find_spec

from fabench.errors import MachineError, install_hint
from fabench.runner.device_runner import DeviceRunner
from fabench.runner.executors.devices import ALL, local_devices
from fabench.runner.executors.local import LocalExecutor
from fabench.runner.sweep import Executor
from fabench.suite import Case, Suite


def open_executor(suite: Suite, cases: Sequence[Case], device: str | None = None, executor: str = "local") -> Executor:
    """`device` and `executor` are as the flags of those names."""
    if executor == "ray":
        if find_spec("ray") is None:
            raise MachineError(f"--executor ray needs Ray. Run {install_hint('ray')}")
        from fabench.runner.executors.cluster import RayExecutor

        return RayExecutor(suite, cases, device or ALL)
    if device == ALL or "," in (device or ""):
        return LocalExecutor(suite, cases, local_devices(str(device)))
    return DeviceRunner(suite, cases, device)
