"""What `fabench history` has measured, and the folder that keeps it."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, ValidationError, model_validator

from fabench.errors import RunFolderError
from fabench.results.codec import parse_json
from fabench.results.files import write_file, writing
from fabench.results.info import Environment
from fabench.results.locking import lock
from fabench.results.record import Status
from fabench.results.stats import Estimate
from fabench.suite.case import Frozen

HISTORY_VERSION = 1
HISTORY_FILE = "measurements.json"
MAX_HISTORY_BYTES = 256 * 2**20
_KIND = "fabench history"

CommitId = Annotated[str, Field(pattern=r"^[0-9a-f]{40,64}$")]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Series(NamedTuple):
    """One line of a chart."""

    case_id: str
    kernel: str


class Attempt(Frozen):
    """How a kernel fared on a case, at one commit."""

    commit: CommitId
    status: Status | Literal["unbuilt"]
    reason: str | None = None
    latency_us: Positive | None = None
    definition: str = ""  # a digest of what the commit took from that day's suite, for lack of its own definition


class Measurement(Frozen):
    """Two commits in alternation, or just one where that failed before the other ran."""

    case_id: str
    kernel: str
    inputs: str = ""  # a digest of the input file, and of any code that no commit holds
    attempts: tuple[Attempt, ...] = Field(min_length=1, max_length=2)
    machine: int | None = None  # an index into `History.machines`
    cost: tuple[Positive, Positive, Positive] | None = None  # the second's time over the first's; its 99.9% interval

    @property
    def series(self) -> Series:
        return Series(self.case_id, self.kernel)

    @property
    def estimate(self) -> Estimate | None:
        return Estimate(*self.cost) if self.cost else None


class History(Frozen):
    machines: tuple[Environment, ...] = ()  # each card with its software
    trees: dict[CommitId, str] = {}  # by which a rewritten commit with the same files is known again
    measurements: tuple[Measurement, ...] = ()  # in the order in which they were made

    @model_validator(mode="after")
    def _costs_are_whole(self) -> Self:
        for each in self.measurements:
            times = [attempt.latency_us for attempt in each.attempts if attempt.status == "ok" and attempt.latency_us]
            if each.cost and (len(times) < 2 or each.machine not in range(len(self.machines))):
                raise ValueError(f"a cost of {each.case_id} lacks its two times or its machine")
        return self

    def on(self, machine: Environment) -> tuple[Self, int]:
        """With that machine, and its index."""
        machines = self.machines if machine in self.machines else (*self.machines, machine)
        return self.model_copy(update={"machines": machines}), machines.index(machine)

    def holding(self, measurements: Iterable[Measurement], trees: Mapping[str, str] | None = None) -> Self:
        """These in place of its own. `trees` has those of their commits that it does not know yet."""
        kept, known = tuple(measurements), {**self.trees, **(trees or {})}
        commits = (attempt.commit for each in kept for attempt in each.attempts)
        return self.model_copy(update={"measurements": kept, "trees": {c: known[c] for c in commits if c in known}})


class HistoryFolder:
    """Its only writer until it is closed. The file is replaced in one step, so a kill leaves it whole."""

    def __init__(self, folder: Path, force: bool = False) -> None:
        self._path = folder / HISTORY_FILE
        if os.path.isfile(folder):
            raise RunFolderError(f"{folder} is a file, not a folder")
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(folder / ".history.lock", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            lock(self._lock, folder)
            self.history = read_history(self._path, force) if os.path.lexists(self._path) else History()
        except BaseException:
            os.close(self._lock)
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        os.close(self._lock)

    def store(self, history: History) -> None:
        head = history.model_dump(mode="json", exclude_defaults=True, exclude={"measurements"})
        opening = json.dumps({"kind": _KIND, "format_version": HISTORY_VERSION, **head}, indent=1).removesuffix("\n}")
        lines = ",\n".join(json.dumps(each.model_dump(exclude_defaults=True)) for each in history.measurements)
        write_file(self._path, f'{opening},\n "measurements": [\n{lines}\n]}}\n')
        self.history = history


def read_history(path: Path, force: bool = False) -> History:
    """With `force` it is empty, as long as the file is one of ours."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_HISTORY_BYTES + 1)
    except OSError as error:
        raise RunFolderError(f"cannot read {path}: {error.strerror}") from None
    try:
        stored = parse_json(data)
        is_ours = isinstance(stored, dict) and stored.get("kind") == _KIND
    except ValueError as error:
        stored, is_ours = error, _KIND.encode() in data[:100]
    if not is_ours:
        raise RunFolderError(f"{path} was not written by `fabench history`; move it away, or choose another --out")
    if force:
        return History()
    if len(data) > MAX_HISTORY_BYTES:
        raise RunFolderError(f"{path} is too large: it may be at most {MAX_HISTORY_BYTES >> 20} MiB")
    if isinstance(stored, dict):
        if (version := stored.get("format_version")) != HISTORY_VERSION:
            raise RunFolderError(
                f"{path} has format version {version}, and this fabench reads {HISTORY_VERSION}; upgrade fabench"
            )
        try:
            return History.model_validate(stored)
        except ValidationError as error:
            first = error.errors()[0]
            stored = f"{'.'.join(map(str, first['loc']))}: {first['msg']}".removeprefix(": ")
    raise RunFolderError(f"{path} is damaged: {stored}. --force starts the history again")
