"""A record's call once more, with the settings that were timed, for its timeline."""

import torch

from fabench.check.faults import describe_error
from fabench.contenders import load_contender
from fabench.inputs.generate import make_inputs
from fabench.inputs.work import work_of
from fabench.measure.local_memory import local_bytes
from fabench.measure.rotation import Rotation
from fabench.measure.timeline import trace_calls
from fabench.results import Record
from fabench.runner.protocol import Done, Problem, Timeline
from fabench.runner.worker.case import COPIES_MEMORY_SHARE
from fabench.suite import Suite

_MOST_CALLS = 128  # in a trace, which a browser must open


def answer_trace(suite: Suite, record: Record, device: torch.device) -> Done:
    try:
        return Done(_timeline(suite, record, device))
    except Exception as error:  # perhaps in the midst of a capture, which spoils the process
        return Done(Problem(describe_error(error)), spent=True)


def _timeline(suite: Suite, record: Record, device: torch.device) -> Timeline:
    contender = load_contender(suite, record.kernel, device, record.case.op)
    inputs = make_inputs(suite, record.case, device)
    gpu = torch.cuda.get_device_properties(device)
    rotation = Rotation(inputs, gpu.L2_cache_size, int(COPIES_MEMORY_SHARE * gpu.total_memory))
    first = contender.prepare(inputs)
    read_bytes = work_of(record.case, contender.element_bytes(first)).input_bytes
    others = map(contender.prepare, rotation.copies(read_bytes)[1:_MOST_CALLS])
    calls = [contender.bind(operands, record.settings) for operands in (first, *others)]
    calls[0]()  # a first call may also compile, tune or fill a workspace
    is_graphed = record.timing == "graph"
    trace, count = trace_calls(calls, "graph" if is_graphed else "eager")
    return Timeline(trace, count, local_bytes(calls[0]) if is_graphed else {})
