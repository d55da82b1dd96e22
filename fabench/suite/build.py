"""From a suite's keys to a `Suite`: the checks that involve more than one key."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from fabench.catalogue import KERNELS
from fabench.errors import SuiteError, unknown_name
from fabench.suite.added import added_kernels
from fabench.suite.case import Case, Filter
from fabench.suite.document import Node
from fabench.suite.expand import count_cases, expand_cases
from fabench.suite.grammar import (
    SETTINGS,
    Axes,
    Defaults,
    GateKeys,
    KernelKeys,
    KernelName,
    ProfileKeys,
    SuiteKeys,
    WorkloadKeys,
)
from fabench.suite.model import Gate, KernelSpec, Suite, Workload
from fabench.suite.names import BUILTIN_KERNELS, SPEEDUP_METRICS
from fabench.suite.sources import Sources
from fabench.suite.totals import separate_totals
from fabench.suite.variants import variants_of

MAX_CASES = 100_000
BEST = "best"
_CALL_KEYS = ("call", "args", "plan", "prepare", "build", "precision")

_Known = dict[str, tuple[str, ...]]  # each name that a suite may use, with the kernels that it stands for


def build_suite(
    keys: SuiteKeys,
    default_name: str,
    folder: Path | None,
    chosen_baseline: str | None,
    kernels: Sequence[str] = (),
    sources: Sources | None = None,
) -> Suite:
    if not keys.workloads:
        raise keys.at("workloads").error("workloads: the list is empty")
    total, sources = 0, sources or Sources(folder or Path.cwd())
    for entry in keys.workloads:
        if (total := total + count_cases(keys.defaults, entry, sources)) > MAX_CASES:
            raise entry.node.error(f"the lists multiply out to {total:,} cases; a suite may have {MAX_CASES:,}")

    settings = {key: value for key, value in keys.given().items() if key in SETTINGS}
    if settings.get("pacing") == "alternating" and "slice_s" in settings:
        raise keys.at("slice_s").error("slice_s has no effect: it needs `pacing: sustained`")

    names = keys.node.entries["kernels"][1].as_mapping("kernels").entries if keys.kernels else {}
    specs: dict[str, KernelSpec] = {}
    known: _Known = {}
    for name, typed in keys.kernels.items():
        variants = _variants(name, typed, names[name][0], taken=known.keys() | keys.kernels.keys() - {name})
        specs |= variants
        known |= {each: (each,) for each in variants} | {name: tuple(variants)}
    flagged = added_kernels(kernels, known)
    specs |= {name: spec for name, spec in flagged.items() if spec}
    known |= {name: (name,) for name in (*specs, *BUILTIN_KERNELS)}
    added = [each for name in flagged for each in known[name]]
    if chosen_baseline is not None and chosen_baseline not in known:
        raise SuiteError(f"--baseline: {unknown_name('kernel', chosen_baseline, known)}")
    if chosen_baseline is not None and len(known[chosen_baseline]) > 1:
        raise SuiteError(f"--baseline: {_several(chosen_baseline, known[chosen_baseline])}")
    baseline = "fa3" if settings.get("requires") == "sm90" else "sdpa"
    if keys.baseline:
        baseline = _kernel(keys.baseline, known)

    workloads: dict[str, Workload] = {}
    for entry in keys.workloads:
        workload = _workload(entry, keys.defaults, known, baseline, added, sources)
        if chosen_baseline is not None:
            listed = [name for typed in entry.kernels for name in _kernels(typed, known)]
            workload = _with_baseline(workload, chosen_baseline, [*listed, *added])
        for part in _split(_with_peers(workload, entry.node, specs)):
            if part.name in workloads:
                raise entry.at("name").error(f"two workloads are named {part.name!r}; give each its own `name`")
            workloads[part.name] = part
    name = keys.name or default_name
    return Suite(name=name, kernels=specs, workloads=tuple(workloads.values()), folder=folder, **settings)


def _variants(name: str, keys: KernelKeys, place: Node, taken: Collection[str]) -> dict[str, KernelSpec]:
    try:
        variants = {spec.name: spec for spec in variants_of(_kernel_spec(name, keys, place))}
    except ValueError as error:
        raise place.error(f"kernel {name!r}: {error}") from None
    if clash := next((each for each in variants if each in taken), None):
        raise place.error(f"the variant {clash!r} has another kernel's name")
    return variants


def _kernel_spec(name: str, keys: KernelKeys, place: Node) -> KernelSpec:
    if name.lower() in BUILTIN_KERNELS:
        raise place.error(f"{name!r} is a built-in kernel; give yours another name")
    if (keys.use is None) == (keys.call is None):
        raise place.error(f"kernel {name!r} needs either `use` or `call`")
    options = {key: value for key, value in keys.given().items() if key not in ("use", "tolerance")}
    for key in options:
        if key not in (KERNELS[keys.use].options if keys.use else _CALL_KEYS):
            takers = [kernel.name for kernel in KERNELS.values() if key in kernel.options]
            owner = f"`use:` with {', '.join(takers)}" if takers else "`call`"
            raise keys.at(key).error(
                f"{key} has no effect on {keys.use or 'a `call`, which takes `args`'}; it needs {owner}"
            )
    if keys.use is None:
        return KernelSpec(name=name, tolerance=keys.tolerance, **options)
    return KernelSpec(name=name, use=keys.use, options=options, tolerance=keys.tolerance)


def _kernels(typed: KernelName, known: _Known) -> tuple[str, ...]:
    name, node = typed
    if name not in known and (name := name.lower()) not in BUILTIN_KERNELS:
        raise node.error(unknown_name("kernel", typed[0], known))
    return known[name]


def _kernel(typed: KernelName, known: _Known) -> str:
    if len(names := _kernels(typed, known)) > 1:
        raise typed[1].error(_several(typed[0], names))
    return names[0]


def _several(name: str, variants: Sequence[str]) -> str:
    return f"{name!r} stands for {len(variants)} variants, and one is needed here, such as {variants[0]!r}"


def _workload(
    keys: WorkloadKeys,
    defaults: Defaults | None,
    known: _Known,
    baseline: str,
    added: Collection[str],
    sources: Sources,
) -> Workload:
    name = keys.name or ((defaults.given() if defaults else {}) | keys.given()).get("op", ["prefill"])[0]
    if keys.baseline:
        baseline = _kernel(keys.baseline, known)
    listed = [kernel for typed in keys.kernels for kernel in _kernels(typed, known)]
    kernels = tuple(dict.fromkeys([baseline, *listed, *added]))
    cases = expand_cases(name, defaults, keys, sources)
    workload = Workload(name=name, baseline=baseline, kernels=kernels, cases=cases)
    gates = tuple(
        _gate(gate, kernel, workload, known) for gate in keys.gates for kernel in _timed(gate.kernel, workload, known)
    )
    profile = _profile(keys.profile, workload, known) if keys.profile else None
    return workload.model_copy(update={"gates": gates, "profile": profile})


def _split(workload: Workload) -> Iterator[Workload]:
    """One for each name that its cases have, with the gates that match some of those cases."""
    for name in dict.fromkeys(case.workload for case in workload.cases):
        cases = tuple(case for case in workload.cases if case.workload == name)
        gates = tuple(each for gate in workload.gates for each in _gates_on(cases, gate))
        yield workload.model_copy(update={"name": name, "cases": cases, "gates": gates})


def _gates_on(cases: Sequence[Case], gate: Gate) -> list[Gate]:
    """None if it matches none of the cases. A gate on total time becomes one for each total."""
    if not (matched := [case for case in cases if case.matches(gate.where)]):
        return []
    totals = separate_totals(matched) if gate.over == "time" else [{}]
    return [gate.model_copy(update={"where": gate.where | where}) for where in totals]


def _with_baseline(workload: Workload, baseline: str, listed: list[str]) -> Workload:
    """The old baseline stays only where the workload names it, so that it need not be installed."""
    named = {*listed, *(gate.kernel for gate in workload.gates), *(gate.vs for gate in workload.gates)}
    kernels = dict.fromkeys([baseline, *(kernel for kernel in workload.kernels if kernel in named)])
    return workload.model_copy(update={"baseline": baseline, "kernels": tuple(kernels)})


def _with_peers(workload: Workload, place: Node, specs: Mapping[str, KernelSpec]) -> Workload:
    """Gives each `vs: best` the workload's peers that multiply in as many bits as the gate's kernel."""
    timed = {name: specs.get(name) or KernelSpec(name=name, use=name) for name in workload.kernels}
    gates = []
    for gate in workload.gates:
        if gate.vs == BEST and BEST not in timed:
            alike = [name for name, spec in timed.items() if spec.is_8_bit == timed[gate.kernel].is_8_bit]
            if not (peers := tuple(name for name in alike if timed[name].is_peer and name != gate.kernel)):
                raise place.error(
                    f"`vs: best`: workload {workload.name!r} times no peer of {gate.kernel!r}'s precision"
                )
            gate = gate.model_copy(update={"peers": peers})
        gates.append(gate)
    return workload.model_copy(update={"gates": tuple(gates)})


def _rival(typed: KernelName, workload: Workload, known: _Known) -> str:
    """A suite's own kernel of that name comes before the meaning of `best`."""
    is_best = typed[0].lower() == BEST and not {typed[0], BEST} & set(known)
    return BEST if is_best else _timed((_kernel(typed, known), typed[1]), workload, known)[0]


def _timed(typed: KernelName, workload: Workload, known: _Known) -> list[str]:
    names = _kernels(typed, known)
    if not (timed := [name for name in names if name in workload.kernels]):
        raise typed[1].error(f"workload {workload.name!r} does not time {names[0]!r}; add it to its `kernels`")
    return timed


def _filter(keys: Axes, what: str, workload: Workload) -> Filter:
    where = {key: tuple(values) for key, values in keys.given().items() if key != "kernel"}
    if not any(case.matches(where) for case in workload.cases):
        raise keys.node.error(f"{what} matches no case of workload {workload.name!r}")
    return where


def _profile(keys: ProfileKeys, workload: Workload, known: _Known) -> Filter:
    where = _filter(keys, "the profile filter", workload)
    if keys.kernel:
        where["kernel"] = tuple(name for typed in keys.kernel for name in _timed(typed, workload, known))
    return where


def _gate(keys: GateKeys, kernel: str, workload: Workload, known: _Known) -> Gate:
    gate = Gate(
        kernel=kernel,
        metric=keys.metric,
        min=keys.min,
        max=keys.max,
        vs=_rival(keys.vs, workload, known) if keys.vs else None,
        over=keys.over,
        where=_filter(keys.where, "this gate", workload) if keys.where else {},
    )
    if gate.min is None and gate.max is None:
        raise keys.node.error("a gate needs `min` or `max`")
    if gate.min is not None and gate.max is not None and gate.min > gate.max:
        raise keys.at("min").error(f"min {gate.min:g} is above max {gate.max:g}, so this gate can never hold")
    if gate.over == "time" and gate.metric not in SPEEDUP_METRICS:
        raise keys.at("over").error("`over: time` weights speedups, so it needs `metric: speedup`")
    if gate.vs == gate.kernel:
        raise keys.at("vs").error(f"this gate compares {gate.kernel!r} with itself")
    return gate
