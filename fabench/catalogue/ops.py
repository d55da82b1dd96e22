"""What a case's `op` means. Other code asks for these traits, and never compares the name."""

from dataclasses import dataclass
from typing import Literal

Bound = Literal["compute", "memory"]


@dataclass(frozen=True)
class Operation:
    name: str
    bound: Bound | None  # what usually limits a good kernel; None for a whole model
    cached: bool = False  # K and V are a cache with lengths, and a sequence has one query unless the case says more
    mixed: bool = False  # the queries are packed, and each sequence has its own number of them and its own pages
    sparse: bool = False  # the queries are packed, and each attends to its own list of a latent cache's slots
    gradients: bool = False  # the timed call is the backward pass
    served: bool = False  # a whole model's requests go through an engine, and the time is that of them all
    products: tuple[int, int] = (1, 1)  # of matrices for each pair of a query and a key: K's width, and V's
    plot: str | None = None  # the name of its throughput plot

    @property
    def whole_model(self) -> bool:
        """Such cases come from `fabench model`, and never from a suite's file."""
        return self.bound is None

    @property
    def tunable(self) -> bool:
        """Whether our kernels take tiles from a tuning table."""
        return not (self.mixed or self.sparse or self.gradients or self.whole_model)

    def usual_q_len(self, kv_len: int) -> int:
        return 1 if self.cached else kv_len


OPS = {
    op.name: op
    for op in (
        Operation("prefill", "compute", plot="tflops"),
        Operation("decode", "memory", cached=True, plot="bandwidth"),
        Operation("step", "compute", cached=True, mixed=True, plot="steps"),
        Operation("sparse", "memory", cached=True, sparse=True, plot="sparse"),
        Operation("backward", "compute", gradients=True, products=(3, 2), plot="backward"),
        Operation("model", None),
        Operation("serve", None, served=True),
    )
}
ATTENTION_OPS = tuple(name for name, op in OPS.items() if not op.whole_model)
