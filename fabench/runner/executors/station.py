"""What a Ray actor runs: the `DeviceRunner` of one device. Kernels run in its workers, as on one machine."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

import ray

from fabench.errors import MachineError
from fabench.lifetime import scratch_folder
from fabench.results import Environment, LaunchProfile, Profile, Record
from fabench.runner.device_runner import DeviceRunner
from fabench.runner.executors.shipment import Shipment
from fabench.runner.launch_profiling import Effort
from fabench.runner.precompile import precompile
from fabench.runner.progress import remark
from fabench.suite import Case


class Place(NamedTuple):
    name: str  # such as `10.0.0.7/cuda:3`
    node: str
    environment: Environment


class Station:
    def open(self, shipment: Shipment, cases: Sequence[Case], kind: str, number: int) -> Place:
        """Ray shows an actor only its own GPU."""
        context = ray.get_runtime_context()
        index = context.get_accelerator_ids()["GPU"][0] if kind == "cuda" else number
        name = f"{ray.util.get_node_ip_address()}/{kind}:{index}"
        self._stack = ExitStack()
        try:
            self._suite = shipment.unpack(self._stack.enter_context(scratch_folder("fabench-node-")))
            self._runner = DeviceRunner(self._suite, cases, kind)
        except MachineError as error:
            raise MachineError(f"on {name}, {error}") from None
        self._runner.name = name
        shipment.check(self._runner.sources, name)
        return Place(name, context.get_node_id(), self._runner.environment)

    def compile(self, cases: Sequence[Case]) -> None:
        precompile(self._suite, cases, "cuda")

    def measure(self, case: Case) -> tuple[list[Record], dict[str, str]]:
        """With the digests of the files that the workers have loaded."""
        try:
            return self._runner.measure(case), self._runner.loaded
        except MachineError as error:  # no worker starts on this device any more
            remark(f"{self._runner.name}: {error}")
            ray.actor.exit_actor()
            raise

    def profile(self, records: Sequence[Record]) -> list[Profile]:
        return list(self._runner.profile(records))

    def profile_launches(self, records: Sequence[Record], effort: Effort) -> list[LaunchProfile]:
        return self._runner.profile_launches(records, effort)

    def close(self) -> None:
        self._runner.close()
        self._stack.close()
