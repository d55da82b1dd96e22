"""A suite as the rest of fabench sees it and a run stores it: checked, with its lists multiplied out."""

from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import Field

from fabench.catalogue import KERNELS
from fabench.errors import SuiteError, unknown_name
from fabench.suite.case import Case, Filter, Frozen, format_key, format_value
from fabench.suite.deployment import Deployment
from fabench.suite.readers import OR_NONE, Boolean, choice, number

Precision = Literal["fp16", "bf16", "fp8"]
Over = Literal["each", "geomean", "mean", "time"]
Pacing = Literal["sustained", "alternating"]
Requirement = Literal["sm90", "cuda"]
Seconds = Annotated[float, number("a number of seconds above 0 and at most a week", lambda s: 0 < s <= 7 * 24 * 3600)]


class KernelSpec(Frozen):
    """A built-in kernel (`use`, with `options`) or the user's function (`call`, with the fields after it)."""

    name: str
    use: str | None = None
    options: dict[str, Any] = {}
    call: str | None = None  # file.py:function beside the suite, or package.module:function
    args: dict[str, Any] = {}
    plan: str | None = None
    prepare: str | None = None
    build: str | None = None  # a shell command; `none` says that there is nothing to build
    relative_to: Literal["suite", "cwd"] = "suite"  # where those files lie; `cwd` for one from the command line
    precision: Precision | None = None  # None: the case's dtype
    tolerance: float | None = None  # None: that of the precision
    variant_of: str | None = None  # the name in the suite's file, where that stands for several

    @property
    def functions(self) -> list[str]:
        """Those of the user's that it names."""
        return [name for name in (self.call, self.plan, self.prepare) if name]

    @property
    def is_own(self) -> bool:
        """Whether it is one of fused_mqa's."""
        return self.use in KERNELS and KERNELS[self.use].own

    @property
    def is_8_bit(self) -> bool:
        return KERNELS[self.use].eight_bit if self.use in KERNELS else self.precision == "fp8"

    @property
    def is_peer(self) -> bool:
        """Whether it is somebody else's code, which no change of the user's can touch."""
        return self.use in KERNELS and not self.is_own


class Gate(Frozen):
    """A bound on one figure of one kernel, over the cases of its workload that match `where`.

    With `vs`, the figure is how many times better `kernel` is than `vs` on the same case: the paired speedup, or
    the ratio of the two figures in the direction that `METRICS` gives. `over` then averages those ratios.
    `time` weights each speedup by the time that `kernel` spends on the case, which gives the ratio of the totals.
    """

    kernel: str
    metric: str
    min: float | None = None
    max: float | None = None
    vs: str | None = None
    over: Over = "each"
    where: Filter = {}
    peers: tuple[str, ...] = ()  # for `vs: best`, those of which the fastest counts on each case

    @property
    def rivals(self) -> tuple[str, ...]:
        """The kernels that `vs` can stand for."""
        return self.peers or ((self.vs,) if self.vs else ())

    def describe(self) -> str:
        """Such as `fused-fp8 geomean speedup vs fa3-fp8 >= 1.2 where seq_len=16K|128K`."""
        bounds = [f"{sign} {bound:g}" for sign, bound in ((">=", self.min), ("<=", self.max)) if bound is not None]
        where = [
            "|".join([format_key(key, first), *(format_value(key, other) for other in others)])
            for key, (first, *others) in self.where.items()
        ]
        words = [
            self.kernel,
            {"each": "", "time": "time-weighted"}.get(self.over, self.over),
            self.metric,
            f"{'vs' if self.metric.startswith('speedup') else 'times better than'} {self.vs}" if self.vs else "",
            " and ".join(bounds),
            "where " + ", ".join(where) if where else "",
        ]
        return " ".join(word for word in words if word)


class Workload(Frozen):
    name: str
    baseline: str
    kernels: tuple[str, ...]  # all that are timed, the baseline first
    cases: tuple[Case, ...]
    profile: Filter | None = None  # None: nothing; {}: everything. It may also have the key `kernel`.
    gates: tuple[Gate, ...] = ()

    def profiles(self, case: Case, kernel: str) -> bool:
        if self.profile is None:
            return False
        where = dict(self.profile)
        return kernel in where.pop("kernel", (kernel,)) and case.matches(where)

    def cases_of(self, gate: Gate) -> list[Case]:
        return [case for case in self.cases if case.matches(gate.where)]


class Suite(Frozen):
    """A field with a description is a top-level key of suites, where its annotation reads it."""

    name: str
    requires: Annotated[Requirement | None, choice(get_args(Requirement)), OR_NONE] = Field(
        default=None, description="Left out, the suite also runs on a CPU."
    )
    timeout_s: Seconds = Field(default=300.0, description="Limit per case and kernel.")
    budget_s: Seconds = Field(default=5.0, description="Time for the timed rounds of one case.")
    slice_s: Seconds = Field(default=0.25, description="Time that a kernel runs in each round; decode takes a fifth.")
    pacing: Annotated[Pacing, choice(get_args(Pacing))] = Field(
        default="sustained", description="Long slices, or call by call at one clock."
    )
    energy: Boolean = Field(default=False, description="Also measure the energy of a call, in longer slices.")
    rounds: int = 6  # a whole model runs just so many, and attention alone more if it needs them
    model_budget_s: float | None = None  # after which a whole model's case starts no further round
    engine_args: dict[str, Any] = {}  # of `vllm.LLM`, in `fabench model --engine vllm`
    deployment: Deployment | None = None  # from `fabench advise`
    kernels: dict[str, KernelSpec] = {}  # those that the suite defines; `kernel` also knows the built-in ones
    workloads: tuple[Workload, ...]
    folder: Path | None = None  # where the file lies; a stored run leaves it out

    @property
    def cases(self) -> list[Case]:
        return [case for workload in self.workloads for case in workload.cases]

    def workload(self, name: str) -> Workload:
        return next(workload for workload in self.workloads if workload.name == name)

    def kernel(self, name: str) -> KernelSpec:
        return self.kernels.get(name) or KernelSpec(name=name, use=name)

    def wants_energy(self, workload: Workload) -> bool:
        return self.energy or any(gate.metric == "energy_mj" for gate in workload.gates)

    def with_gates_of(self, other: "Suite") -> "Suite":
        """This suite's cases under the other's gates, workload by workload."""
        workloads = {workload.name: workload.model_copy(update={"gates": ()}) for workload in self.workloads}
        for source in other.workloads:
            for gate in source.gates:
                if source.name not in workloads:
                    raise SuiteError(f"gates for an {unknown_name('workload', source.name, workloads)}")
                if not workloads[source.name].cases_of(gate):
                    raise SuiteError(f"the gate `{gate.describe()}` matches no case of the run's {source.name!r}")
            if source.gates:
                workloads[source.name] = workloads[source.name].model_copy(update={"gates": source.gates})
        return self.model_copy(update={"workloads": tuple(workloads.values())})

    def home_of(self, spec: KernelSpec) -> Path:
        """The folder from which a kernel's files are named."""
        return self.resolve(".") if spec.relative_to == "suite" else Path.cwd()

    def resolve(self, path: str) -> Path:
        """A path typed in the suite, which is relative to the suite's file."""
        return (self.folder or Path.cwd()) / Path(path).expanduser()
