"""A sweep over a Ray cluster. Ray places an actor on each device, and its `ActorPool` hands them the cases."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, redirect_stdout, suppress
from itertools import count
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError
from ray.util import ActorPool

from fabench.errors import FabenchError, MachineError
from fabench.results import LaunchProfile, Profile, Record
from fabench.results.digests import edited_files, fingerprint, project_folder
from fabench.runner.executors.connection import cluster_address, connected
from fabench.runner.executors.devices import shared_environment
from fabench.runner.executors.shipment import Shipment
from fabench.runner.executors.station import Place, Station
from fabench.runner.launch_profiling import Effort
from fabench.runner.progress import SweepProgress, remark
from fabench.runner.sources import git_commit
from fabench.runner.sweep import Executor
from fabench.suite import Case, Suite

_POLL_S = 0.2
_PLACING_S = 300.0  # how long Ray may look for a device while the sweep has nothing else to do
_CLOSING_S = 2.0

Actor = Any
Reference = Any


class _Lost(Exception):
    """An actor, or its node, is gone."""


class RayExecutor(Executor):
    """A lost actor is asked for again, and joins the pool if Ray finds it a device."""

    def __init__(self, suite: Suite, cases: Sequence[Case], device: str) -> None:
        self._suite = suite
        self._cases = cases
        self._shipment = Shipment.pack(suite)
        self._numbers = count()
        self._loaded: dict[str, str] = {}
        self._places: dict[Actor, Place] = {}  # of the actors that work
        self._opening: dict[Reference, Actor] = {}
        self._stack = ExitStack()
        try:
            self._stack.enter_context(redirect_stdout(sys.stderr))  # stdout is for results, whatever Ray prints
            size = sum(map(len, self._shipment.files.values()))
            self._kind, workers = self._stack.enter_context(connected(device, size))
            self._stack.callback(self._close_stations)
            self._shipped = ray.put(self._shipment)
            self._open(workers)
        except BaseException:
            self.close()
            raise

    @property
    def sources(self) -> dict[str, str]:
        return self._shipment.sources

    @property
    def loaded(self) -> dict[str, str]:
        return self._loaded

    def compile(self, cases: Sequence[Case], progress: SweepProgress) -> None:
        if self._kind == "cuda":
            with progress.stage("compiling"):
                one_per_node = {place.node: actor for actor, place in self._places.items()}
                for reference in [actor.compile.remote(cases) for actor in one_per_node.values()]:
                    with suppress(_Lost):  # its first case finds that out
                        _result(reference)

    def measure_all(self, cases: Sequence[Case], progress: SweepProgress) -> Iterator[list[Record]]:
        progress.names_devices = True
        pool = ActorPool(list(self._places))
        flying: dict[Reference, tuple[Actor, Case]] = {}
        repeated: set[str] = set()

        def begin(actor: Actor, case: Case) -> Reference:
            progress.begin(case)
            flying[reference := actor.measure.remote(case)] = actor, case
            return reference

        for case in cases:
            pool.submit(begin, case)
        left = len(cases)
        while left:
            for actor in self._replacements():
                pool.push(actor)
            with suppress(TimeoutError, StopIteration, RayError):  # the pool does not say which case a fault hit
                pool.get_next_unordered(_POLL_S)
            for reference in _ready(flying):
                actor, case = flying.pop(reference)
                try:
                    records, loaded = _result(reference)
                    self._add_loaded(loaded, records[0].device)
                except _Lost:
                    # The pool may hand one more case to an actor that is known to be lost, which costs it nothing.
                    place = self._replace(actor)
                    if place is None or case.case_id not in repeated:
                        if place:
                            repeated.add(case.case_id)
                            remark(f"{case.case_id} runs again, since its worker on {place.name} was lost")
                        pool.submit(begin, case)
                        continue
                    records = self._lost_twice(case, place)
                left -= 1
                yield records

    def profile(self, records: Sequence[Record]) -> Iterator[Profile]:
        """On one device, since counters do not depend on the card."""
        for _ in range(2):
            self._replacements()
            actor = next(iter(self._places))
            try:
                return iter(_result(actor.profile.remote(records)))
            except _Lost:
                self._replace(actor)
        raise MachineError("two workers were lost while they profiled. The times are stored; go on with --resume")

    def profile_launches(self, records: Sequence[Record], effort: Effort) -> list[LaunchProfile]:
        """Nobody asked for these, so a worker that is lost meanwhile costs only them."""
        if (actor := next(iter(self._places), None)) is None:
            return []
        try:
            return _result(actor.profile_launches.remote(records, effort))
        except _Lost:
            self._replace(actor)
            return []

    def close(self) -> None:
        self._stack.close()

    def _add_loaded(self, loaded: dict[str, str], device: str | None) -> None:
        """Those that this machine has too. A node's own copy of a file that was not shipped must be the same."""
        project = project_folder(self._suite)
        new = {name: each for name, each in loaded.items() if self._loaded.get(name) != each}
        new = {name: each for name, each in new.items() if fingerprint(project / name)}
        if others := edited_files(self._suite, {name: new[name] for name in new.keys() - self.sources.keys()}):
            raise MachineError(f"{device} has another version of {', '.join(others)} than this machine")
        self._loaded |= new

    def _open(self, workers: int) -> None:
        actors = [self._request() for _ in range(workers)]
        try:
            ray.get([actor.__ray_ready__.remote() for actor in actors], timeout=_PLACING_S)
            self._places = {actor: _result(reference) for reference, actor in self._opening.items()}
        except GetTimeoutError:
            raise MachineError(f"Ray found no room for {workers} workers in {_PLACING_S:g} s") from None
        except (RayError, _Lost) as error:
            cause = str(error).strip().splitlines()[-1]
            raise MachineError(
                f"a worker did not start; every node needs fabench installed. Ray says: {cause}"
            ) from None
        self._opening.clear()
        self._first = next(iter(self._places.values()))
        environment = shared_environment({place.name: place.environment for place in self._places.values()})
        card = None if cluster_address() else environment.card  # a lost worker may come back on any card
        self.environment = environment.model_copy(update={"card": card, "git_commit": git_commit()})

    def _request(self) -> Actor:
        needs = {"num_cpus": 0, "num_gpus": 1} if self._kind == "cuda" else {"num_cpus": 1}
        actor: Actor = ray.remote(**needs)(Station).remote()
        self._opening[actor.open.remote(self._shipped, self._cases, self._kind, next(self._numbers))] = actor
        return actor

    def _replace(self, actor: Actor) -> Place | None:
        """Where it was; None if it has been replaced before."""
        if place := self._places.pop(actor, None):
            ray.kill(actor)  # one that is only out of reach must not go on timing
            self._request()
        return place

    def _replacements(self) -> list[Actor]:
        """Those that have become ready. Waits for one if no other works."""
        deadline = time.monotonic() + _PLACING_S
        added = []
        while True:
            for reference in _ready(self._opening):
                actor = self._opening.pop(reference)
                try:
                    place = _result(reference)
                    shared_environment({"the run": self._first.environment, place.name: place.environment})
                except (_Lost, MachineError) as error:
                    remark(f"a lost worker is not replaced: {error}")
                    ray.kill(actor)
                else:
                    self._places[actor] = place
                    added.append(actor)
            if self._places:
                return added
            if not self._opening or time.monotonic() > deadline:
                raise MachineError("every worker is lost. Finished cases are stored; go on with --resume")
            time.sleep(_POLL_S)

    def _lost_twice(self, case: Case, place: Place) -> list[Record]:
        workload = self._suite.workload(case.workload)
        record = Record(case=case, kernel=workload.baseline, baseline=workload.baseline, status="crashed")
        fields = {"reason": "its worker or node was lost twice", "device": place.name, "card": place.environment.card}
        return [record.model_copy(update={"kernel": kernel, **fields}) for kernel in workload.kernels]

    def _close_stations(self) -> None:
        """One that is busy does not answer. Its workers end with it all the same."""
        if closing := [actor.close.remote() for actor in self._places]:
            ray.wait(closing, num_returns=len(closing), timeout=_CLOSING_S)


def _ready(references: dict[Reference, Any]) -> list[Reference]:
    return ray.wait(list(references), num_returns=len(references), timeout=0)[0] if references else []


def _result(reference: Reference) -> Any:
    try:
        return ray.get(reference)
    except RayTaskError as error:
        if isinstance(error.cause, FabenchError):
            raise error.cause from None
        raise
    except RayError as error:
        raise _Lost(str(error).strip().splitlines()[-1]) from None
