"""A model in memory, and what is measured on it under one attention kernel at a time."""

import functools
import inspect
import time
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

from fabench.catalogue import KERNELS
from fabench.contenders import Settings
from fabench.contenders.fa3 import import_fa3
from fabench.inputs.generate import DTYPES
from fabench.measure.replay import synchronize
from fabench.models.loading import load_model, most_positions
from fabench.models.observing import Observer, observing
from fabench.models.scoring import Score
from fabench.refusals import Unsupported
from fused_mqa.integrations.transformers_cache import FusedCache

IMPLEMENTATIONS = {
    **{"fused": "fused_mqa", "fused-qk8": "fused_mqa_qk8", "fused-fp8": "fused_mqa_fp8"},
    **{name: "fused_mqa" for name, kernel in KERNELS.items() if kernel.only_caches},
    **{"fa3": "fabench_fa3", "sdpa": "sdpa"},
}
_PROMPT = 128  # tokens of a window that go before those that are read through the cache
_BATCH_TOKENS, _BATCH_LOGITS = 2**14, 2**30  # of the windows that are read together


@dataclass(frozen=True)
class Generation:
    first_token_s: float
    token_s: list[float]
    logits: Tensor  # of every token, the first one first
    cache_bytes: int
    peak_bytes: int | None  # with the weights; None on a CPU


class LanguageModel:
    def __init__(self, name: str, dtype: str, device: torch.device) -> None:
        self.device = device
        self._model = load_model(name, device, dtype=DTYPES[dtype])
        self._config = self._model.config.get_text_config()
        # transformers renamed this keyword within release 5.
        self._cache_keyword = (
            "cache" if "cache" in inspect.signature(self._model.forward).parameters else "past_key_values"
        )
        self._format: str | None = None

    def use(self, kernel: str, settings: dict[str, Settings] | None = None) -> str:
        """Returns the `attn_implementation`. The caller has checked that this machine can run the kernel.

        `settings` are FA3's keywords for `prefill` and for `decode`.
        """
        if kernel == "fa3":
            if getattr(self._config, "attention_chunk_size", None):
                raise Unsupported("fa3 is not given the chunks of this model's attention")
            attend = functools.partial(_fa3, import_fa3(), settings or {})
            transformers.AttentionInterface.register(IMPLEMENTATIONS[kernel], attend)
        try:
            self._model.set_attn_implementation(IMPLEMENTATIONS[kernel])
        except ValueError as refusal:  # such as SDPA for a model with sinks
            raise Unsupported(str(refusal).partition(". ")[0]) from None
        self._format = KERNELS[kernel].cache_format
        return self._config._attn_implementation

    def observing(self, kernel: str) -> AbstractContextManager[Observer]:
        """Notes what serves the attention of the calls inside, after `use(kernel)`."""
        return observing(self._model, IMPLEMENTATIONS[kernel], self._config.num_attention_heads)

    def generate(self, length: int, tokens: int, capacity: int, seed: int) -> Generation:
        """A random prompt, and then `tokens` more, which are the same for every kernel. The cache holds `capacity`."""
        ids = torch.randint(
            self._config.vocab_size, (1, length + tokens), generator=torch.Generator().manual_seed(seed)
        )
        positions = torch.arange(length + tokens)[None].clamp(max=(most_positions(self._config) or 2**31) - 1)
        steps = zip(*(x.to(self.device).split([length, *[1] * tokens], 1) for x in (ids, positions)), strict=True)
        on_gpu = self.device.type == "cuda"
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        cache = FusedCache(self._config, capacity, self._format)
        options = {self._cache_keyword: cache, "use_cache": True, "logits_to_keep": 1}
        seconds, logits = [], []
        for step, at in steps:
            synchronize(self.device)
            began = time.perf_counter()
            logits.append(self._model(step, position_ids=at, **options).logits[0, -1])
            synchronize(self.device)
            seconds.append(time.perf_counter() - began)
        peak = torch.cuda.max_memory_allocated() if on_gpu else None
        return Generation(seconds[0], seconds[1:], torch.stack(logits).double().cpu(), cache.nbytes, peak)

    def perplexity(self, tokens: list[int], context: int) -> float:
        """Of every token but the first, in windows that each start afresh."""
        score = Score()
        for windows, targets in self.batches(tokens, context, None):
            score.add(self.predict(windows, None)[0], targets[0], None)
        return score.perplexity

    def batches(self, tokens: list[int], context: int, step: int | None) -> list[tuple[Tensor, Tensor]]:
        """Windows of one length, [windows, tokens], and the token that follows each of theirs.

        With a `step` a call waits for Python, so it takes as many windows as the limits allow. Without, it takes one.
        """
        most = min(_BATCH_TOKENS, _BATCH_LOGITS // self._config.vocab_size) if step else 0
        pairs = torch.tensor([tokens[:-1], tokens[1:]], device=self.device)
        whole = pairs.shape[1] // context * context
        full = pairs[:, :whole].view(2, -1, context).split(max(most // context, 1), 1)
        return [(batch[0], batch[1]) for batch in (*full, pairs[:, None, whole:]) if batch.numel()]

    def predict(self, windows: Tensor, step: int | None) -> Tensor:
        """The logits after each token of `windows`, with no cache.

        With a `step`, a prompt fills the cache and the other tokens follow so many at a time. Only those get logits.
        """
        if step is None:
            return self._model(windows, use_cache=False).logits
        length = windows.shape[1]
        prompt = min(_PROMPT, (length + 1) // 2)
        options = {self._cache_keyword: FusedCache(self._config, length, self._format), "use_cache": True}
        pieces = [windows[:, :prompt], *(windows[:, start : start + step] for start in range(prompt, length, step))]
        return torch.cat([self._model(piece, **options).logits for piece in pieces], 1)[:, prompt:]


@functools.lru_cache(maxsize=1)
def language_model(name: str, dtype: str, device: torch.device) -> LanguageModel:
    return LanguageModel(name, dtype, device)


def _fa3(
    fa3: Any, settings: dict[str, Settings], module: torch.nn.Module, *arguments: Tensor, **extras: Any
) -> tuple[Tensor, None]:
    if extras.get("s_aux") is not None or any(x is not None for x in (*arguments[3:], extras.get("position_bias"))):
        raise Unsupported("FA3 takes no sinks, no bias and no mask of a model's own")
    q, k, v = (x.transpose(1, 2) for x in arguments[:3])
    window = extras.get("sliding_window")
    options = {
        "causal": True,
        "softmax_scale": extras.get("scaling"),
        "window_size": (window - 1, 0) if window else (-1, -1),
        "softcap": extras.get("softcap") or 0.0,
    }
    if q.shape[1] == 1:
        return fa3.flash_attn_with_kvcache(q, k, v, **settings.get("decode", {}), **options), None
    return fa3.flash_attn_func(q, k, v, **settings.get("prefill", {}), **options), None
