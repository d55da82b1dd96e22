"""A vLLM engine in this process, and what is measured on it."""

import random
import statistics
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from fabench.models.loading import has_random_weights, save_config
from fabench.serving.traces import TracedRequest
from fabench.vllm_plugin import take_custom

OURS, THEIRS = "fused_mqa", "vllm_fa3"
_BACKENDS: dict[str, dict[str, Any]] = {
    OURS: {"backend": "CUSTOM"},
    THEIRS: {"backend": "FLASH_ATTN", "flash_attn_version": 3},
}
_PROBED_TOKENS, _PROBED_IDS = 4, 64
_WEIGHT_STD = 0.02  # as transformers initialises them


class Facts(NamedTuple):
    paths: tuple[str, ...]  # what serves the attention layers
    cache_blocks: int
    version: str


@dataclass(frozen=True)
class Served:
    seconds: float  # until the last request ends
    first_token_s: float  # the median over the requests
    token_s: float | None  # likewise, of the time between a request's tokens


class Engine:
    """`path` is `OURS` or `THEIRS`, and `arguments` are those of `vllm.LLM`. Its workers must be in this process."""

    def __init__(self, name: str, path: str, arguments: dict[str, Any]) -> None:
        import vllm

        take_custom()  # whatever plugins are installed
        arguments = arguments | {"attention_config": dict(_BACKENDS[path]), "skip_tokenizer_init": True}
        if has_random_weights(name):
            with tempfile.TemporaryDirectory() as folder:
                save_config(name, folder)
                llm = vllm.LLM(model=folder, load_format="dummy", **arguments)
            llm.apply_model(_randomise)
        else:
            llm = vllm.LLM(model=name, **arguments)
        self._vllm, self._llm, self._engine = vllm, llm, llm.llm_engine
        self._implementations = llm.apply_model(_implementations)[0]
        self._vocabulary = self._engine.model_config.get_vocab_size()
        self._sent = 0

    def facts(self) -> Facts:
        paths = tuple(sorted(set(map(_path_of, self._implementations))))
        return Facts(paths, self._engine.vllm_config.cache_config.num_gpu_blocks, self._vllm.__version__)

    def serve(self, requests: Sequence[TracedRequest], fp8: bool) -> Served:
        """All arrive at once."""
        seconds, times, _ = self._run(requests, fp8)
        gaps = [
            (each[-1] - each[0]) / (request.output_tokens - 1)
            for each, request in zip(times, requests, strict=True)
            if request.output_tokens > 1
        ]
        return Served(seconds, statistics.median(each[0] for each in times), statistics.median(gaps) if gaps else None)

    def probe(self, requests: Sequence[TracedRequest], fp8: bool) -> list[list[float]]:
        """Some logits, less their mean, for the first few new tokens of each request. Those tokens are forced."""
        *ids, forced = random.Random(0).sample(range(self._vocabulary), min(_PROBED_IDS + 1, self._vocabulary))
        short = [each._replace(output_tokens=min(each.output_tokens, _PROBED_TOKENS)) for each in requests]
        _, _, logprobs = self._run(short, fp8, allowed_token_ids=[forced], logprob_token_ids=ids)
        rows = torch.tensor([[token[each].logprob for each in ids] for request in logprobs for token in request])
        return (rows - rows.mean(1, keepdim=True)).tolist()

    def _run(self, requests: Sequence[TracedRequest], fp8: bool, **sampling: Any) -> tuple[float, list, list]:
        """The time of all, and of each request the times at which tokens came and their log-probabilities."""
        for each in self._implementations:
            if _path_of(each) == OURS:  # no graph holds a long chunk, so one engine serves both precisions
                each.fp8 = fp8
        sampling |= {"temperature": 0, "ignore_eos": True, "detokenize": False}
        sampling["output_kind"] = self._vllm.sampling_params.RequestOutputKind.DELTA
        tokens, first = random.Random(0), self._sent
        for prompt_tokens, output_tokens in requests:
            prompt = {"type": "token", "prompt_token_ids": tokens.choices(range(self._vocabulary), k=prompt_tokens)}
            self._engine.add_request(
                str(self._sent), prompt, self._vllm.SamplingParams(max_tokens=output_tokens, **sampling)
            )
            self._sent += 1
        times: list[list[float]] = [[] for _ in requests]
        logprobs: list[list[Any]] = [[] for _ in requests]
        began = time.perf_counter()
        while self._engine.has_unfinished_requests():
            outputs = self._engine.step()
            now = time.perf_counter() - began
            for output in outputs:
                index, new = int(output.request_id) - first, output.outputs[0]
                times[index] += [now] * len(new.token_ids)
                logprobs[index] += new.logprobs or ()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        if [len(each) for each in times] != [request.output_tokens for request in requests]:
            raise RuntimeError("vLLM ended a request before its last token")
        return max(each[-1] for each in times), times, logprobs


def _implementations(model: torch.nn.Module) -> list[Any]:
    return [each.impl for each in model.modules() if hasattr(each, "attn_backend") and hasattr(each, "impl")]


def _path_of(implementation: Any) -> str:
    name = type(implementation).__name__
    if name == "FlashAttentionImpl":
        return f"vllm_fa{implementation.vllm_flash_attn_version}"
    return OURS if name == "FusedMqaImpl" else name


@torch.inference_mode()
def _randomise(model: torch.nn.Module) -> None:
    """vLLM's dummy weights are so small that attention is uniform, and a wrong kernel gives the same logits."""
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.dtype in (torch.float16, torch.bfloat16):
            if weight.ndim > 1:
                weight.normal_(std=_WEIGHT_STD)
            elif name.endswith("weight"):  # of a norm
                weight.fill_(1)
