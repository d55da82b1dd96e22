"""Which devices `--device` names, and whether they may share a run."""

import subprocess
import sys
from collections.abc import Mapping

from fabench.errors import MachineError
from fabench.results import Environment
from fabench.results.compatibility import machine_differences

ALL = "all"


def local_devices(device: str) -> list[str]:
    """Each with a number, such as `cuda:0` or `cpu:1`. Without a GPU, `all` is the CPU."""
    if device == ALL:
        return [f"cuda:{index}" for index in range(_gpu_count())] or ["cpu:0"]
    names = device.split(",")
    return [
        f"cpu:{number}" if name == "cpu" else "cuda:0" if name == "cuda" else name for number, name in enumerate(names)
    ]


def shared_environment(environments: Mapping[str, Environment]) -> Environment:
    """That of the run, from those of its devices by name."""
    (first, environment), *others = environments.items()
    for name, other in others:
        if changes := machine_differences(environment, other):
            raise MachineError(f"{first} and {name} cannot share a run: {'; '.join(changes)}")
    card = None if any(other.card != environment.card for _, other in others) else environment.card
    exclusive = any(each.exclusive for each in environments.values())
    return environment.model_copy(update={"card": card, "exclusive": exclusive})


def _gpu_count() -> int:
    """From a process of its own, since the sweep's never imports torch."""
    command = [sys.executable, "-P", "-c", "import torch; print(torch.cuda.device_count())"]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True)
    if result.returncode:
        raise MachineError("cannot count the GPUs, since PyTorch does not load. Run `fabench doctor`")
    return int(result.stdout.split()[-1])
