"""The sweep. `DeviceRunner` and what it imports run in the user's process, which never imports torch.

Kernels run in the processes of `fabench.runner.worker`, which can be killed and started again.
"""

from fabench.runner.device_runner import DeviceRunner

__all__ = ["DeviceRunner"]
