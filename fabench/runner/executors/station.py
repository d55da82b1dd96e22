"""What a Ray actor runs: the `Bench` of one device. Kernels run in its workers, as on one machine."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

import ray

from fabench.errors import MachineError
from fabench.lifetime import scratch_folder
from fabench.results import Environment, Profile, Record
from fabench.runner.bench import Bench
from fabench.runner.executors.shipment import Shipment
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
            self._bench = Bench(self._suite, cases, kind)
        except MachineError as error:
            raise MachineError(f"on {name}, {error}") from None
        self._bench.name = name
        shipment.check(self._bench.sources, name)
        return Place(name, context.get_node_id(), self._bench.environment)

    def compile(self, cases: Sequence[Case]) -> None:
        precompile(self._suite, cases, "cuda")

    def measure(self, case: Case) -> tuple[list[Record], dict[str, str]]:
        """With the digests of the files that the workers have loaded."""
        try:
            return self._bench.measure(case), self._bench.loaded
        except MachineError as error:  # no worker starts on this device any more
            remark(f"{self._bench.name}: {error}")
            ray.actor.exit_actor()
            raise

    def profile(self, records: Sequence[Record]) -> list[Profile]:
        return list(self._bench.profile(records))

    def close(self) -> None:
        self._bench.close()
        self._stack.close()
