"""A case of `fabench model --engine vllm` in the worker: the engines take turns at the same requests."""

import statistics
from typing import Any

import torch

from fabench.models.engines import EngineProcess, Engines
from fabench.models.serving import OURS, THEIRS, Served
from fabench.models.serving_plan import OWN_CACHES, requests_of
from fabench.refusals import Unsupported
from fabench.results import spell
from fabench.runner.worker.model import ModelRun
from fabench.suite import Suite

_kept: list[tuple[Suite, Engines]] = []  # from case to case, since an engine takes a minute to start


def close_engines() -> None:
    while _kept:
        _kept.pop()[1].close()


class ServingRun(ModelRun):
    def _measure(self) -> None:
        requests = requests_of(self._suite, self._case)
        has_fp8_cache = str(self._suite.engine_args.get("kv_cache_dtype")).startswith("fp8")
        # An engine with a smaller cache starts last: the others would have no room for as many tokens as it takes.
        for kernel in sorted(self._figures, key=lambda kernel: kernel in OWN_CACHES):
            figures, is_fp8 = self._figures[kernel], has_fp8_cache or self._has_fp8_chunks(kernel)
            figures["precision"] = "int8" if kernel in OWN_CACHES else "fp8" if is_fp8 else self._case.dtype
            with self._running(kernel):
                facts = self._engine(kernel).facts
                figures["path"] = "+".join(facts.paths) or "unknown"
                if facts.paths != (self._path(kernel),):
                    raise Unsupported(f"{kernel} does not serve all of this model's attention: {figures['path']} does")
                figures["config"] = spell({"vllm": facts.version, "cache_blocks": facts.cache_blocks})

        def ask(kernel: str, method: str) -> Any:
            return self._engine(kernel).ask(method, requests, self._has_fp8_chunks(kernel))

        logits = {}
        for kernel in self._figures:  # which also compiles the kernels
            with self._running(kernel):
                logits[kernel] = torch.tensor(ask(kernel, "probe"), dtype=torch.float64)
        self._check_logits(logits)
        rounds: dict[str, list[Served]] = {kernel: [] for kernel in self._figures}
        for order in self._orders():
            for kernel in order:
                with self._running(kernel):
                    rounds[kernel].append(ask(kernel, "serve"))
        for kernel, results in rounds.items():
            seconds = [result.seconds for result in results]
            self._figures[kernel] |= {
                "timing": "wall",
                "samples_us": tuple(1e6 * each for each in seconds),
                "tokens_per_s": sum(map(sum, requests)) / statistics.median(seconds),
                **_in_ms("first_token", [result.first_token_s for result in results]),
                **_in_ms("token", [result.token_s for result in results if result.token_s]),
            }

    def _has_fp8_chunks(self, kernel: str) -> bool:
        return self._suite.kernel(kernel).is_8_bit and kernel not in OWN_CACHES

    def _path(self, kernel: str) -> str:
        return OURS if self._suite.kernel(kernel).is_own else THEIRS

    def _engine(self, kernel: str) -> EngineProcess:
        if not _kept or _kept[0][0] is not self._suite:
            close_engines()
            assert self._case.model is not None
            dtype = {"bf16": "bfloat16", "fp16": "float16"}[self._case.dtype]
            arguments = self._suite.engine_args | {"dtype": dtype, "enable_prefix_caching": False}
            count = len({(self._path(each), OWN_CACHES.get(each)) for each in self._workload.kernels})
            _kept.append((self._suite, Engines(self._case.model, arguments, count, self._device)))
        return _kept[0][1].of(self._path(kernel), OWN_CACHES.get(kernel))


def _in_ms(figure: str, seconds: list[float]) -> dict[str, Any]:
    samples = tuple(1e3 * each for each in seconds)
    return {f"{figure}_ms": statistics.median(samples), f"{figure}_samples_ms": samples} if samples else {}
