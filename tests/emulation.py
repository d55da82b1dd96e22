"""Runs an older GPU's code on a newer one, such as an A100's on an H100.

Triton chooses layouts and instructions for the older GPU, and ptxas assembles them for the one at hand.
"""

import triton

from fused_mqa.common import devices

GPUS = {
    "A100": devices.Limits(capability=(8, 0), sms=108, shared_bytes=163 << 10, l2_bytes=40 << 20),
    "A10": devices.Limits(capability=(8, 6), sms=72, shared_bytes=99 << 10, l2_bytes=6 << 20),
    "L4": devices.Limits(capability=(8, 9), sms=58, shared_bytes=99 << 10, l2_bytes=48 << 20),
    "RTX5090": devices.Limits(capability=(12, 0), sms=170, shared_bytes=99 << 10, l2_bytes=96 << 20),
}


def emulate(name):
    """For the rest of this process, and not for those that it starts. Call it before any kernel has run."""
    gpu, own_limits = GPUS[name], devices.limits
    devices.limits = lambda device: gpu if device.type == "cuda" else own_limits(device)
    triton.knobs.propagate_env = False
    triton.knobs.runtime.override_arch = "sm{}{}".format(*gpu.capability)  # as TRITON_OVERRIDE_ARCH does
    # Triton then refuses to load a kernel that the emulated GPU would have no room for.
    triton.compiler.compiler.max_shared_mem = lambda device: gpu.shared_bytes
