"""A case: one attention problem, on which every kernel of its workload is measured."""

import zlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, get_args

from pydantic import BaseModel, ConfigDict, Field

from fabench.catalogue import OPS, Operation
from fabench.catalogue.ops import ATTENTION_OPS, Bound
from fabench.suite import document, scalars
from fabench.suite.readers import OR_NONE, Boolean, Function, Keys, Natural, Positive, Reader, choice, number, scalar

if TYPE_CHECKING:
    Op = str
    _AnyOp = str
else:
    Op, _AnyOp = Literal[ATTENTION_OPS], Literal[tuple(OPS)]
Dtype = Literal["fp16", "bf16"]
L2 = Literal["cold", "warm"]
KvLayout = Literal["separate", "interleaved"]

DEFAULT_OUTLIER_SHARE = 0.001
STEP_PAGE_SIZE = 16
# What a sparse case has unless it says otherwise: DeepSeek V3.2's head, as vLLM stores it.
SPARSE_KEYS: dict[str, Any] = {"latent": True, "head_dim": 576, "dtype": "bf16", "causal": True, "topk": 2048}
SPARSE_V_DIM, SPARSE_PAGE_SIZE = 512, 64
FILE_PREFIX = "file:"
_E4M3_ALIASES = dict.fromkeys(("fp8", "fp8_e4m3", "float8_e4m3fn", "torch.float8_e4m3fn"), "e4m3")
_MOST_SPELT_GROUPS = 4
_COMPUTE_BOUND_ROWS = 128  # of queries for each key that is read
DTYPE_ALIASES = {
    **dict.fromkeys(("float16", "half", "f16", "torch.float16", "torch.half"), "fp16"),
    **dict.fromkeys(("bfloat16", "torch.bfloat16"), "bf16"),
}

# Case keys, or `seq_len` for kv_len, each with the values that it may have.
Filter = dict[str, tuple[Any, ...]]


class Frozen(BaseModel):
    """Immutable. Fields that a later version stored are ignored, so that new columns keep the format's version."""

    model_config = ConfigDict(frozen=True, extra="ignore")


class Requests(NamedTuple):
    """So many requests of a step that have the same lengths. `kv_len` counts the step's own tokens."""

    q_len: int
    kv_len: int
    number: int = 1


class _InputFile(Keys, title="`inputs`"):
    file: Annotated[str, scalar(scalars.path, {"type": "string"})]


_SHARE = number("a share from 0 to 1", lambda value: 0 <= value <= 1, percent=1)
_GENERATED = choice(("normal", "outliers", "sink", "peaked"))


def _read_inputs(node: document.Node, key: str) -> str:
    if isinstance(node, document.Mapping):
        return FILE_PREFIX + _InputFile.model_validate(node).file
    return _GENERATED.read(node, key)


_INPUTS = Reader(_read_inputs, lambda _: {"anyOf": [_GENERATED.spellings, _InputFile.model_json_schema()]})


class Case(Frozen):
    """A field with a description is a key of suites, where its annotation reads it.

    The defaults never change: case ids and stored runs leave out every key that has its default.
    """

    workload: str
    op: Annotated[_AnyOp, choice(ATTENTION_OPS)] = Field(default="prefill", description="The operation.")
    batch: Positive = Field(default=1, description="Sequences in the batch.")
    q_len: Positive = Field(description="Queries per sequence. Default: kv_len in prefill, 1 over a cache.")
    kv_len: Positive = Field(description="Keys per sequence.")
    heads: Positive = Field(default=32, description="Query heads.")
    kv_heads: Positive = Field(default=1, description="Key and value heads; must divide heads.")
    head_dim: Positive = Field(default=128, description="Width of a head.")
    dtype: Annotated[Dtype, choice(get_args(Dtype), DTYPE_ALIASES)] = Field(
        default="fp16", description="Type of inputs and output."
    )
    causal: Boolean = Field(default=False, description="Causal mask, aligned bottom-right.")
    inputs: Annotated[str, _INPUTS] = Field(default="normal", description="The data.")  # a file's is file:PATH
    window: Annotated[Natural | None, OR_NONE] = Field(
        default=None, description="Keys that a query sees on each side of its own position. Default: all."
    )
    softcap: Annotated[float, number("at least 0", lambda value: value >= 0)] = Field(
        default=0.0, description="Bound on the scores, by tanh; 0 is none."
    )
    page_size: Annotated[Positive | None, OR_NONE] = Field(
        default=None, description=f"Tokens per page of a cache. Default: contiguous; {STEP_PAGE_SIZE} in a step."
    )
    ragged: Boolean = Field(default=False, description="Unequal lengths, the longest as given; in prefill, packed.")
    # Set exactly when inputs is `outliers`.
    outlier_share: Annotated[float | None, _SHARE] = Field(
        default=None, description=f"For `inputs: outliers`, their share. Default: {DEFAULT_OUTLIER_SHARE}."
    )
    input_seed: Natural = Field(default=0, description="Seed of the inputs.")
    l2: Annotated[L2, choice(get_args(L2))] = Field(
        default="cold", description="Whether the inputs may stay in the L2 between calls."
    )
    model: str | None = None  # only `fabench model` makes such cases; their `inputs` is a text, if a file
    sinks: Boolean = Field(default=False, description="Whether each head has a logit that joins its softmax's sum.")
    attention_chunk: Natural = Field(default=0, description="A query sees only its own chunk of keys; 0 is none.")
    kv_dtype: Annotated[Literal["e4m3"] | None, choice(("e4m3",), _E4M3_ALIASES), OR_NONE] = Field(
        default=None, description="Type of a cache, which then has descales. Default: the case's dtype."
    )
    kv_layout: Annotated[KvLayout, choice(get_args(KvLayout))] = Field(
        default="separate", description="Whether a cache's K and V are two tensors, or halves of one as in vLLM."
    )
    head_dim_v: Annotated[Positive | None, OR_NONE] = Field(
        default=None, description="Width of a head of V, and so of the output. Default: head_dim."
    )
    latent: Boolean = Field(default=False, description="Whether V is the first head_dim_v columns of K.")
    requests: tuple[Requests, ...] = ()  # of a step; batch is then their number, and the lengths their longest
    weight: float | None = None  # how many calls the case stands for, among those of a trace or a model's layers
    new_tokens: int | None = None  # that an engine gives each of `batch` prompts; None where `inputs` is their trace
    mask: Annotated[Function | None, OR_NONE] = Field(
        default=None, description="A FlexAttention mask_mod, as file.py:function, on top of causal and window."
    )
    score: Annotated[Function | None, OR_NONE] = Field(
        default=None, description="A FlexAttention score_mod, as file.py:function, applied after any softcap."
    )
    total: str | None = None  # where a workload lists several configs or traces: this one's, such as `config=a.json`
    repeat: int = 0  # how many earlier totals of the workload have this same case, which keeps its id unique
    max_len: Annotated[Positive | None, OR_NONE] = Field(
        default=None, description="Keys that each row of a step's page table has room for. Default: the longest's."
    )
    topk: Annotated[Positive | None, OR_NONE] = Field(
        default=None, description=f"Keys that each query of a sparse case has chosen. Default: {SPARSE_KEYS['topk']}."
    )
    overlap: Annotated[float, _SHARE] = Field(
        default=0.0, description="The share of its chosen keys that a query keeps from the one before it."
    )
    extra_topk: Natural = Field(default=0, description="Further keys that each query has chosen from a second cache.")

    @cached_property
    def case_id(self) -> str:
        """Unique within a suite, such as `prefill/seq_len=16K,kv_heads=8,causal=true`. Not safe as a file name."""
        keys = self.model_dump(exclude_defaults=True, exclude={"workload", "weight", "total"})
        if self.outlier_share == DEFAULT_OUTLIER_SHARE:
            del keys["outlier_share"]
        if self.requests:
            keys = {key: value for key, value in keys.items() if key not in ("batch", "q_len", "kv_len")}
            keys["requests"] = self.requests
        elif self.operation.cached:
            if self.q_len == 1:
                del keys["q_len"]
        elif self.q_len == self.kv_len:
            keys = {"seq_len" if key == "kv_len" else key: value for key, value in keys.items() if key != "q_len"}
        return f"{self.workload}/" + ",".join(f"{key}={format_value(key, value)}" for key, value in keys.items())

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> "Case":
        # pydantic would copy the cached id along with the fields.
        return Case(**{**self.model_dump(), **(update or {})})

    @property
    def operation(self) -> Operation:
        return OPS[self.op]

    @property
    def bound(self) -> Bound | None:
        """What limits a good kernel. In a step that depends on the mix, and over a latent cache on the heads."""
        if not (self.operation.mixed or (self.latent and self.operation.cached)):
            return self.operation.bound
        groups = self.requests or [Requests(self.q_len, self.kv_len)]
        pairs = sum(number * self._pairs(q_len, kv_len) for q_len, kv_len, number in groups)
        rows = self.heads // self.kv_heads * pairs / sum(number * kv_len for _, kv_len, number in groups)
        return "compute" if rows * (2 if self.latent else 1) > _COMPUTE_BOUND_ROWS else "memory"

    def _pairs(self, q_len: int, kv_len: int) -> float:
        """Of one sequence. In a sparse case, a key that no query has chosen is not read, and so counts as one pair."""
        pairs = q_len * (kv_len - (q_len - 1) / 2)
        return max(kv_len, min(pairs, q_len * self.chosen_keys)) if self.operation.sparse else pairs

    @property
    def seq_len(self) -> int:
        return self.kv_len

    @property
    def v_dim(self) -> int:
        return self.head_dim_v or self.head_dim

    @property
    def chosen_keys(self) -> int:
        """Of each query, in both caches."""
        return (self.topk or 0) + self.extra_topk

    @property
    def window_size(self) -> tuple[int, int]:
        """The window as FA3 takes it: how many keys a query sees to the left and right of its own position."""
        if self.window is None:
            return (-1, -1)
        return (self.window, 0 if self.causal else self.window)

    @property
    def input_file(self) -> str | None:
        """The path of `inputs: {file: ...}` as typed; `Suite.resolve` finds it."""
        return self.inputs.removeprefix(FILE_PREFIX) if self.inputs.startswith(FILE_PREFIX) else None

    @property
    def functions(self) -> list[str]:
        """Those of the user's that it names, from the suite's folder."""
        return [name for name in (self.mask, self.score) if name]

    def matches(self, where: Filter) -> bool:
        return all(getattr(self, key) in values for key, values in where.items())


CASE_KEYS = tuple(Case.model_fields)
_LENGTH_KEYS = ("seq_len", "q_len", "kv_len", "window", "attention_chunk", "max_len")


def format_length(tokens: int) -> str:
    return f"{tokens // 1024}K" if tokens and tokens % 1024 == 0 else str(tokens)


def format_requests(requests: Sequence[Requests]) -> str:
    """Such as `2K:16K+64x1:4K`: a chunk of 2K queries over 16K keys, and 64 single tokens over 4K each."""
    return "+".join(
        f"{number}x" * (number > 1) + f"{format_length(q)}:{format_length(kv)}" for q, kv, number in requests
    )


def _abridged(requests: Sequence[Requests]) -> str:
    """A long list as its largest request, the number of the others, and a checksum."""
    if len(requests) <= _MOST_SPELT_GROUPS:
        return format_requests(requests)
    largest = max(requests, key=lambda each: each.q_len * each.kv_len)
    others = sum(each.number for each in requests) - largest.number
    return f"{format_requests([largest])}+{others}-more-{zlib.crc32(format_requests(requests).encode()):08x}"


def format_key(key: str, value: object) -> str:
    """Such as `kv_len=4K`. A case's `total` is such text already."""
    return str(value) if key == "total" and value else f"{key}={format_value(key, value)}"


def format_value(key: str, value: object) -> str:
    """A case key's value as a suite spells it."""
    if isinstance(value, tuple):
        return _abridged(value)
    if value is None or isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return format_length(value) if isinstance(value, int) and key in _LENGTH_KEYS else str(value)
