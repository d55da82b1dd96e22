"""The keys of a suite's file, as pydantic models. Case keys and settings are taken from `Case` and `Suite`."""

import json
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, get_args

from pydantic import BaseModel, Field, ValidationInfo, WithJsonSchema, create_model, field_validator
from pydantic.json_schema import GenerateJsonSchema

from fabench.catalogue import FIGURES
from fabench.serving.schedule import MAX_STEPS
from fabench.suite import scalars
from fabench.suite.case import DTYPE_ALIASES, Case, format_value
from fabench.suite.document import Mapping, Node, Sequence
from fabench.suite.model import Over, Precision, Suite
from fabench.suite.names import BUILTIN_KERNELS, METRICS, SPEEDUP_METRICS
from fabench.suite.readers import (
    BOOLEAN_SPELLINGS,
    NUMBER_SPELLINGS,
    Arguments,
    Boolean,
    Function,
    Keys,
    ListOf,
    Name,
    Named,
    Natural,
    OneOrMore,
    Positive,
    Reader,
    choice,
    number,
    scalar,
)

_FLASHINFER_BACKENDS = ("fa2", "fa3", "cuda-cores", "persistent", "xqa", "mla-fa2", "mla-fa3")


def _keys_of(model: type[BaseModel], *, many: bool) -> dict[str, Any]:
    """The model's fields that have a description, as keys that a file may leave out."""
    keys = {}
    for key, field in model.model_fields.items():
        if description := field.description:
            if not (field.is_required() or field.default is None):
                description += f" Default: {format_value(key, field.default)}."
            kind = field.rebuild_annotation()
            keys[key] = (OneOrMore[kind] if many else kind, Field(None, description=description))  # type: ignore[valid-type]
    return keys


AXES = _keys_of(Case, many=True)
AXES["seq_len"] = (OneOrMore[Positive], Field(None, description="Keys, and in prefill also queries. K is 1024."))
SETTINGS = _keys_of(Suite, many=False)
if TYPE_CHECKING:
    Axes = Keys
    Settings = Keys
else:
    Axes = create_model("Axes", __base__=Keys, **AXES)
    Settings = create_model("Settings", __base__=Keys, **SETTINGS)


_NAME_SPELLINGS = {"type": "string", "minLength": 1, "examples": BUILTIN_KERNELS}
# With its node, since the names that exist are known only when the whole file is read.
KernelName = Annotated[tuple[str, Any], Reader(lambda node, key: (node.read(key, scalars.name), node), _NAME_SPELLINGS)]


_FORMATS = (656, 584, 528, 288)
_CACHE_BYTES = Reader(
    lambda node, key: int(choice(tuple(map(str, _FORMATS))).read(node, key)), lambda _: {"enum": list(_FORMATS)}
)


class KernelKeys(Keys, title="a kernel"):
    use: Annotated[str, choice(BUILTIN_KERNELS)] | None = Field(None, description="A built-in kernel.")
    # The catalogue says which built-in kernel takes which of these. A list makes a variant for each value.
    block_q: OneOrMore[Positive] | None = None
    block_k: OneOrMore[Positive] | None = None
    block_v: OneOrMore[Positive] | None = None
    prefetch: OneOrMore[Positive] | None = None
    num_warpgroups: OneOrMore[Positive] | None = None
    pingpong: OneOrMore[Boolean] | None = None
    persistent: OneOrMore[Boolean] | None = None
    pack_gqa: OneOrMore[Boolean] | None = None
    path: OneOrMore[Annotated[str, choice(("hopper", "portable"))]] | None = None
    num_splits: OneOrMore[Natural] | None = None
    deterministic: OneOrMore[Boolean] | None = Field(None, description="Backward: repeat bit for bit. Default: false.")
    incoherent: OneOrMore[Boolean] | None = None
    seed: OneOrMore[Natural] | None = None
    iterations: OneOrMore[Natural] | None = None
    qk_int8: OneOrMore[Boolean] | None = None
    cache_bytes: OneOrMore[Annotated[int, _CACHE_BYTES]] | None = Field(
        None, description="Sparse: the format of the cache. Default: 656 at 576 columns, and 584 at 512."
    )
    cache_seqlens: OneOrMore[Boolean] | None = Field(
        None, description="Decode: whether FA3 gets it. Default: the faster way."
    )
    backend: OneOrMore[Annotated[str, choice(_FLASHINFER_BACKENDS)]] | None = Field(
        None, description="FlashInfer's family of kernels. Default: the fastest."
    )
    autotune: OneOrMore[Boolean] | None = Field(
        None, description="Whether Inductor tries tiles for flex. Default: true."
    )

    call: Function | None = Field(None, description="file.py:function beside the suite, or package.module:function.")
    args: Arguments | None = Field(None, description="Keyword arguments of the function. A list makes variants.")
    plan: Function | None = Field(None, description="A function of shapes and lengths that gives the call's keywords.")
    prepare: Function | None = Field(None, description="An untimed function of q, k and v, for layout or quantisation.")
    build: Annotated[str, scalar(scalars.command, {"type": "string"})] | None = Field(
        None, description="A shell command that builds it in the repository's root, or `none`."
    )
    precision: Annotated[Precision, choice(get_args(Precision), DTYPE_ALIASES)] | None = Field(
        None, description="Default: the case's dtype."
    )
    tolerance: Annotated[float, number("more than 0", lambda value: value > 0, percent=1)] | None = Field(
        None, description="The worst_row_error beyond which the kernel is wrong. Default: that of its precision."
    )


class RequestKeys(Keys, title="a request"):
    q_len: Positive = Field(1, description="Its tokens in this step.")
    kv_len: Positive = Field(description="Its keys, those tokens included.")
    count: Positive = Field(1, description="How many such requests follow each other.")


def _read_steps(node: Node, key: str) -> list[list[Node]]:
    """A list of requests is one step, and a list of such lists is several."""
    items = node.items if isinstance(node, Sequence) else [node]
    steps = [item.items for item in items if isinstance(item, Sequence)]
    steps = steps if items and len(steps) == len(items) else [items]
    if not all(steps):
        raise node.error(f"{key}: the list is empty")
    return steps


def _steps_spellings(steps: dict[str, Any]) -> dict[str, Any]:
    return {"anyOf": [steps["items"]["items"], steps["items"], steps]}


def _read_columns(node: Node, key: str) -> list[tuple[str, ...]]:
    """The two names are one value."""
    names = tuple(item.read(key, scalars.name) for item in node.items) if isinstance(node, Sequence) else ()
    if len(names) != 2 or names[0] == names[1]:
        raise node.error(f"{key}: expected the names of two columns, as in [prompt_tokens, output_tokens]")
    return [names]


_TWO_NAMES = {"type": "array", "items": {"type": "string"}, "minItems": 2, "maxItems": 2}
FilePath = Annotated[str, scalar(scalars.path, {"type": "string"})]
TRACE_DEFAULTS: dict[str, Any] = {
    "steps": 16,
    "token_budget": 8192,
    "max_requests": 64,
    "trace_columns": None,
    "prefix_caching": False,
    "sampling": "simple",
}
TRACE_LIMITS = {"steps": MAX_STEPS, "max_requests": 1024}


class CaseKeys(Axes):
    """With the keys that stand for several of a case's own, and so cannot filter cases."""

    requests: Annotated[list[list[RequestKeys]], Reader(_read_steps, _steps_spellings)] | None = Field(
        None, description="The requests of a step, in their order."
    )
    config: OneOrMore[FilePath] | None = Field(
        None, description="A model's config.json, its folder or its name on the hub, for the shapes and the dtype."
    )
    tp: OneOrMore[Positive] | None = Field(None, description="GPUs that share the heads; a case is one's. Default: 1.")
    trace: OneOrMore[FilePath] | None = Field(None, description="A request trace to draw steps from.")
    trace_columns: Annotated[list[tuple[str, str]], Reader(_read_columns, _TWO_NAMES)] | None = Field(
        None, description="The trace's columns of prompt and output tokens. Default: those of a known format."
    )
    prefix_caching: OneOrMore[Boolean] | None = Field(
        None, description="Whether a prompt skips the blocks that an earlier one has cached. Default: false."
    )
    steps: OneOrMore[Positive] | None = Field(None, description="How many to draw from the trace. Default: 16.")
    sampling: OneOrMore[Annotated[str, choice(("simple", "stratified"))]] | None = Field(
        None, description="`stratified` draws from all of a long trace, by the layers' own costs. Default: simple."
    )
    token_budget: OneOrMore[Positive] | None = Field(None, description="Most tokens in a trace's step. Default: 8K.")
    max_requests: OneOrMore[Positive] | None = Field(None, description="Most requests in a trace's step. Default: 64.")


class Defaults(CaseKeys, title="`defaults`"): ...


class Point(CaseKeys, title="a case"): ...


class Where(Axes, title="`where`"): ...


class ProfileKeys(Axes, title="`profile`"):
    kernel: OneOrMore[KernelName] = []


class GateKeys(Keys, title="a gate"):
    kernel: KernelName
    metric: Annotated[str, choice(METRICS)]
    vs: KernelName | None = Field(
        None, description="Judge how many times better the kernel is than this one, or than the `best` peer."
    )
    min: Annotated[float, WithJsonSchema(NUMBER_SPELLINGS)] | None = None
    max: Annotated[float, WithJsonSchema(NUMBER_SPELLINGS)] | None = None
    over: Annotated[Over, choice(get_args(Over))] = Field(
        "each", description="Judge each case, an average, or their total time."
    )
    where: Where | None = Field(None, description="Only the cases that have these values.")

    @field_validator("min", "max", mode="before")
    @classmethod
    def _read_bound(cls, node: Node, info: ValidationInfo) -> float:
        """What `80%` and `1.5x` mean depends on the metric."""
        is_ratio = info.data["vs"] is not None or info.data["metric"] in SPEEDUP_METRICS
        percent = None if is_ratio else FIGURES[info.data["metric"]].whole
        return node.read(str(info.field_name), partial(scalars.number, percent=percent, times=is_ratio))


def _read_profile(node: Node, key: str) -> Node | None:
    """`true` is a filter that asks nothing, and `false` is none."""
    if isinstance(node, Mapping):
        return node
    return Mapping(node.file, node.line) if node.read(key, scalars.boolean) else None


class WorkloadKeys(CaseKeys, title="a workload"):
    name: Name | None = Field(None, description="Unique in the suite. Default: its op.")
    baseline: KernelName | None = Field(None, description="Default: the suite's.")
    kernels: OneOrMore[KernelName] = Field(description="What to time beside the baseline.")
    cases: ListOf[Point] | None = Field(None, description="Chosen points, each multiplied by the workload's lists.")
    profile: Annotated[ProfileKeys | None, Reader(_read_profile, lambda keys: {"anyOf": [BOOLEAN_SPELLINGS, keys]})] = (
        Field(None, description="Run Nsight Compute: on everything, or on what a filter matches.")
    )
    gates: ListOf[GateKeys] = []


class SuiteKeys(Settings, title="the suite"):
    name: Name | None = Field(None, description="Default: the file's name.")
    baseline: KernelName | None = Field(None, description="Speedups are over it. Default: fa3 with sm90, else sdpa.")
    kernels: Named[KernelKeys] = Field({}, description="Variants of built-in kernels, and your own.")
    defaults: Defaults | None = Field(None, description="Case keys for every workload.")
    workloads: ListOf[WorkloadKeys]


class _FileSchema(GenerateJsonSchema):
    """In these models None stands for a key that is left out, which is no value that a file can give."""

    def nullable_schema(self, schema: Any) -> Any:
        return self.generate_inner(schema["schema"])

    def default_schema(self, schema: Any) -> Any:
        return super().default_schema(schema) if schema.get("default") else self.generate_inner(schema["schema"])

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def json_schema() -> str:
    schema = SuiteKeys.model_json_schema(schema_generator=_FileSchema)
    for properties in [model["properties"] for name, model in schema["$defs"].items() if name != "RequestKeys"]:
        for key in properties.keys() & CaseKeys.model_fields:  # up to five models have them, and one copy is enough
            schema["$defs"][key], properties[key] = properties[key], {"$ref": f"#/$defs/{key}"}
    return json.dumps(
        {"$schema": _FileSchema.schema_dialect, **schema, "title": "fabench suite"}, indent=1, sort_keys=True
    )
