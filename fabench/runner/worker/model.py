"""A whole-model case in the worker: generation from a prompt, or the perplexity of a text."""

import gc
import math
import random
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from fabench.catalogue import OPS
from fabench.catalogue.precisions import PRECISIONS
from fabench.check.audit import Answers
from fabench.check.integrity import Wrong
from fabench.contenders import Settings, load_contender
from fabench.contenders.fa3 import KNOBS, Fa3
from fabench.inputs.generate import make_inputs
from fabench.models.loading import load_tokens
from fabench.models.running import IMPLEMENTATIONS, Generation, LanguageModel, language_model
from fabench.models.scoring import Score
from fabench.refusals import Unsupported
from fabench.results import Record, spell
from fabench.runner.protocol import Done
from fabench.runner.worker.case import CaseRun
from fabench.runner.worker.kernel_run import KernelRun
from fabench.suite import KernelSpec
from fused_mqa import UnsupportedError

_TOKENS = 16
_NOT_FINITE = "the logits hold NaN or infinity"


class ModelRun(CaseRun):
    def measure(self) -> Done:
        return self.guarded(self._records)

    def _records(self) -> list[Record]:
        self._measure()
        return [self._record(kernel, "ok") for kernel in self._figures]

    def _measure(self) -> None:
        case = self._case
        self._detours: dict[str, str] = {}  # what ran, for each kernel that did not serve every call
        assert case.model is not None
        model = language_model(case.model, case.dtype, self._device)
        for kernel, figures in self._figures.items():
            with self._running(kernel):
                contender = self._contenders[kernel] = load_contender(self._suite, kernel, self._device)
                figures["precision"] = contender.precision(case)
        if case.input_file is None:
            self._generate(model)
        else:
            self._read(model, load_tokens(case.model, self._suite.resolve(case.input_file)))

    def _generate(self, model: LanguageModel) -> None:
        def once() -> Generation:
            return model.generate(self._case.kv_len, _TOKENS, self._case.kv_len + _TOKENS, self._case.input_seed)

        if "fa3" in self._figures:
            with self._running("fa3"):
                settings = {op: self._search_fa3(op) for op in ("prefill", "decode")}
            config = "; ".join(f"{op} {spell(each)}" for op, each in settings.items())
            self._figures["fa3"] |= {"settings": settings, "config": config}
            gc.collect()  # the search's tensors must not count towards a peak
        order = list(self._figures)
        rounds: dict[str, list[Generation]] = {kernel: [] for kernel in order}
        # The warm-up is a whole generation, since the choice of kernel may depend on the length or the step.
        logits = {}
        for kernel in order:
            with self._observed(model, kernel):
                logits[kernel] = once().logits
        self._check_logits(logits)
        self._refuse_detours()
        for order in self._orders():
            for kernel in order:
                with self._running(kernel):
                    model.use(kernel, self._figures[kernel].get("settings"))
                    rounds[kernel].append(once())
            self._check_logits({kernel: results[-1].logits for kernel, results in rounds.items()})
        for kernel, results in rounds.items():
            last, samples_us = results[-1], tuple(1e6 * result.first_token_s for result in results)
            self._figures[kernel] |= {
                "timing": "wall",
                "samples_us": samples_us,
                "first_token_ms": statistics.median(samples_us) / 1e3,
                "token_ms": 1e3 * statistics.median(seconds for result in results for seconds in result.token_s),
                "cache_mib": last.cache_bytes / 2**20,
                "peak_mib": last.peak_bytes and last.peak_bytes / 2**20,
            }

    def _orders(self) -> Iterator[list[str]]:
        """The kernels of each round, shuffled."""
        order, shuffler = list(self._figures), random.Random(0)
        end = time.monotonic() + (self._suite.model_budget_s or math.inf)
        for _ in range(self._suite.rounds):
            shuffler.shuffle(order)
            yield order
            if time.monotonic() > end:
                return

    @contextmanager
    def _observed(self, model: LanguageModel, kernel: str) -> Iterator[None]:
        """Runs the model under a kernel, and records what served its attention."""
        with self._running(kernel):
            model.use(kernel, self._figures[kernel].get("settings"))
            try:
                with model.observing(kernel) as observer:
                    yield
            except UnsupportedError as refusal:  # of our attention, or of the cache that every kernel gets
                raise Unsupported(str(refusal)) from None
            self._figures[kernel]["path"] = observer.path
            if observer.path != IMPLEMENTATIONS[kernel]:
                self._detours[kernel] = observer.describe()

    def _refuse_detours(self) -> None:
        """Figures of other code must not stand under a kernel's name."""
        for kernel, calls in self._detours.items():
            self._blame(kernel, Unsupported(f"{kernel} does not serve all of this model's attention: {calls}"))

    def _blame(self, kernel: str, fault: Exception) -> None:
        """Ends this attempt at the case, which starts again without the kernel."""
        with self._running(kernel):
            raise fault

    def _check_logits(self, logits: dict[str, Tensor]) -> None:
        """Against the baseline's; but where that is ours and a peer runs too, it is the peer that is trusted."""
        baseline = self._workload.baseline
        for kernel, own in logits.items():
            if not own.isfinite().all():
                self._blame(kernel, Wrong(_NOT_FINITE))
        trusted = next((kernel for kernel in logits if self._suite.kernel(kernel).is_peer), baseline)
        for kernel, own in logits.items():
            figures = self._figures[kernel]
            if baseline in logits and kernel != baseline:
                figures["logit_error"] = _distance(own, logits[baseline])
            if trusted in logits:
                tolerance = max(
                    PRECISIONS[self._figures[each]["precision"]].logit_tolerance for each in (kernel, trusted)
                )
                if (error := _distance(own, logits[trusted])) > tolerance:
                    reason = f"the logits are {error:.0%} off {trusted}'s; the tolerance is {tolerance:.0%}"
                    self._blame(kernel, Wrong(reason))

    def _search_fa3(self, op: str) -> Settings:
        """A sweep's search, on one layer. A model hands over just the filled part of its cache, so no lengths."""
        q_len = OPS[op].usual_q_len(self._case.kv_len)
        inputs = make_inputs(self._suite, self._case.model_copy(update={"op": op, "q_len": q_len}), self._device)
        fa3 = Fa3(KernelSpec(name="fa3", use="fa3", options={"cache_seqlens": False}), self._device)
        figures: dict[str, Any] = {}
        KernelRun(fa3, self._rotation(inputs), Answers(inputs), self._timing("fa3"), figures)
        return {name: figures["settings"][name] for name in KNOBS}

    def _read(self, model: LanguageModel, tokens: list[int]) -> None:
        """In windows that each start afresh. The kernels take turns on a batch, so that few logits are kept."""
        case, baseline = self._case, self._workload.baseline
        step = case.q_len if case.q_len < case.kv_len else None
        scores = {kernel: Score() for kernel in sorted(self._figures, key=lambda kernel: kernel != baseline)}
        for windows, targets in model.batches(tokens, case.kv_len, step):
            right = None
            for kernel, score in scores.items():
                with self._observed(model, kernel):
                    logits = model.predict(windows, step)
                    for index, own in enumerate(logits):
                        scored = targets[index, windows.shape[1] - len(own) :]
                        score.add(own, scored, None if right is None else right[index])
                if math.isnan(score.loss):
                    self._blame(kernel, Wrong(_NOT_FINITE))
                right = logits if kernel == baseline else right
            self._refuse_detours()
        for kernel, score in scores.items():
            self._figures[kernel] |= {"perplexity": score.perplexity, "tokens": score.tokens}
            if base := scores.get(baseline):
                rise = 100 * (score.perplexity / base.perplexity - 1)
                self._figures[kernel] |= {"perplexity_rise_pct": rise, "kl_divergence": score.kl_divergence}


def _distance(logits: Tensor, reference: Tensor) -> float:
    return float((logits - reference).norm() / reference.norm())
