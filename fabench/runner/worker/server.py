"""What a worker does with each request."""

import gc
from collections.abc import Callable

import torch

from fabench.check.faults import classify, describe_error
from fabench.check.seal import Seal
from fabench.contenders import load_contender
from fabench.inputs.generate import make_inputs
from fabench.inputs.mods import load_mods
from fabench.measure.replay import synchronize
from fabench.refusals import Misnamed, Unavailable
from fabench.runner import protocol
from fabench.runner.protocol import Compile, Done, Explore, Notice, Problem, Request, Running
from fabench.runner.worker.attention import AttentionRun
from fabench.runner.worker.calibration import calibrate
from fabench.runner.worker.device import is_healthy, release_memory
from fabench.runner.worker.machine import describe_machine, open_nvml
from fabench.runner.worker.probing import answer_probe
from fabench.runner.worker.space import space_of
from fabench.runner.worker.tracing import answer_trace
from fabench.suite import Suite


class Server:
    def __init__(self, suite: Suite, device: torch.device, notify: Callable[[Notice], None]) -> None:
        self._suite = suite
        self._device = device
        self._notify = notify
        self._nvml = open_nvml(device)
        self._run: AttentionRun | None = None
        self._seal = Seal()

    def answer(self, request: Request) -> Done:
        match request, self._run:
            case protocol.Describe(), _:
                return self._describe()
            case protocol.Load(kernel), _:
                self._notify(Running(kernel))
                return self._load(lambda: load_contender(self._suite, kernel, self._device))
            case protocol.LoadMods(case), _:
                return self._load(lambda: load_mods(case, self._suite.resolve(".")))
            case protocol.Probe(), _:
                return answer_probe(self._suite, request, self._device, self._seal, self._notify)
            case Compile(), _:
                return self._tidied(self._compile(request))
            case Explore(), _:
                return self._tidied(self._explore(request))
            case protocol.Trace(record), _:
                self._notify(Running(record.kernel))
                return self._tidied(answer_trace(self._suite, record, self._device))
            case protocol.Measure(), _:
                return self._tidied(self._measure_model(request))
            case protocol.Enter(), _:
                return self._enter(request)
            case protocol.Slice(kernel, seconds), AttentionRun() as run:
                return run.guarded(lambda: run.time_slice(kernel, seconds))
            case protocol.Energy(kernel), AttentionRun() as run:
                return run.guarded(lambda: run.energy(kernel))
            case protocol.Loop(kernel, latency_us, was_idle), AttentionRun() as run:
                return run.guarded(lambda: run.loop(kernel, latency_us, was_idle))
            case protocol.Conclude(kernel, samples_us), AttentionRun() as run:
                return run.guarded(lambda: run.conclude(kernel, samples_us))
            case protocol.Leave(), _:
                return self._leave()
        raise TypeError(f"this worker cannot answer {type(request).__name__} now")

    def _describe(self) -> Done:
        environment = describe_machine(self._device, self._nvml)
        if not self._suite.deployment:
            return Done(environment)
        return self._tidied(Done(environment.model_copy(update=calibrate(self._suite, self._device))))

    def _load(self, load: Callable[[], object]) -> Done:
        try:
            load()
        except Unavailable as error:
            return Done(Problem(str(error), misnamed=isinstance(error, Misnamed)))
        except (Exception, SystemExit) as error:
            return Done(Problem(f"Loading it raised {describe_error(error)}."))
        return Done()

    def _compile(self, request: Compile) -> Done:
        self._notify(Running(request.kernel))
        try:
            contender = load_contender(self._suite, request.kernel, self._device, request.case.op)
            operands = contender.prepare(make_inputs(self._suite, request.case, self._device))
            for settings in contender.candidates(request.case):
                contender.bind(operands, settings)()
            contender.rounded(operands, 0)
            synchronize(self._device)
        except Exception:
            return Done(spent=not is_healthy(self._device))
        return Done()

    def _explore(self, request: Explore) -> Done:
        contender = load_contender(self._suite, request.kernel, self._device)
        try:
            return Done(space_of(contender, make_inputs(self._suite, request.case, self._device)))
        except Exception as error:
            if classify(error, contender)[0] == "crashed":
                raise
            return Done()

    def _measure_model(self, request: protocol.Measure) -> Done:
        from fabench.runner.worker.model import ModelRun  # loads transformers
        from fabench.runner.worker.serving import ServingRun

        run = ServingRun if request.case.operation.served else ModelRun
        return run(self._suite, request, self._device, self._nvml, self._notify).measure()

    def _enter(self, request: protocol.Enter) -> Done:
        self._run = run = AttentionRun(self._suite, request, self._device, self._nvml, self._notify)
        done = run.guarded(lambda: run.enter(self._seal))
        if not done.spent:
            release_memory(self._device)  # other processes share the GPU
        return done

    def _leave(self) -> Done:
        self._run = None
        return self._tidied(Done())

    def _tidied(self, done: Done) -> Done:
        if not done.spent:
            gc.collect()
            gc.freeze()  # what is left is torch's own; skipping it keeps later collections short
            release_memory(self._device)
        return done
