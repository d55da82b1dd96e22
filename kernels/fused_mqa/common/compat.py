"""Every use of a Triton internal on the host, apart from Gluon's, which are in `sm90.compat`."""

import functools
import inspect
import operator
from collections.abc import Callable
from dataclasses import is_dataclass
from typing import Any

import triton
import triton.language as tl
from triton.backends.nvidia import driver as nvidia
from triton.runtime import driver, jit

RELEASE = tuple(int(part) for part in triton.__version__.split(".")[:2])
# A later release may specialise on more than `launcher` knows, so there Triton dispatches every launch.
CAN_RELAUNCH = RELEASE <= (3, 9)
# The C library's `getenv`. `os.environ.get` takes twenty times as long to find nothing.
getenv: Callable[[str], str | None] = triton.knobs.getenv

_knobs, _serialise = triton.knobs.runtime, jit.serialize_specialization_data
_MOST_ADDRESSES = 512  # whose encoded descriptors are kept, for each layout
_digests: dict[Callable[..., Any], str] = {}


def can_relaunch(function: Any) -> bool:
    return CAN_RELAUNCH and isinstance(function, triton.JITFunction)


def specialised(function: Any) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    """Picks the run-time arguments that may change what Triton compiles."""
    places = [i for i, param in enumerate(function.params) if not (param.do_not_specialize or param.is_constexpr)]
    return operator.itemgetter(*places) if len(places) > 1 else lambda args: tuple(args[i] for i in places)


def pin_key(function: Any) -> None:
    """Gives a kernel one key in Triton's cache. Under 3.6 that depends on which kernels the process has run before."""
    if RELEASE == (3, 6) and isinstance(function, triton.JITFunction):
        _ = function.cache_key  # which also records the globals that Triton checks at each dispatch
        function.hash = _digest(function)


class _Callees(jit.DependenciesFinder):
    def _update_hash(self, func: Any) -> None:
        self.hasher.update(_digest(func).encode())


def _digest(function: Any) -> str:
    """Of its source, its place, its global constants, and the same of all that it calls."""
    if (known := _digests.get(function.fn)) is None:
        found = _Callees(function.__name__, function.get_capture_scope(), {}, function.src)
        found.visit(function.parse())
        used = [(name, x) for (name, _), (x, _) in found.used_global_vals.items() if type(x) is tl.constexpr]
        found.hasher.update(repr((function.starting_line_number, used)).encode())
        known = _digests[function.fn] = found.ret
    return known


def allow_compile_hooks() -> None:
    """Triton gives such a hook, like vLLM's, a kernel's constants as JSON, and would fail on a dataclass."""
    if (_knobs.jit_cache_hook or _knobs.jit_post_compile_hook) and jit.serialize_specialization_data is _serialise:
        jit.serialize_specialization_data = _serialise_dataclasses


def _serialise_dataclasses(name: str, signature: Any, constants: dict[Any, Any], *others: Any) -> str:
    plain = {place: repr(x) if is_dataclass(getattr(x, "value", x)) else x for place, x in constants.items()}
    return _serialise(name, signature, plain, *others)


@functools.cache
def mend_interpreter() -> None:
    """Two faults of its own, at which it raises on kernels that compile."""
    from triton.runtime import interpreter

    # A comparison keeps its operands' type, so that of two scalars is spread over a block as integers: no mask in 3.9.
    splat = interpreter.InterpreterBuilder.create_splat

    def splat_truth(builder: Any, block: Any, scalar: Any) -> Any:
        is_truth = scalar.data.dtype == bool
        return splat(builder, block, interpreter.TensorHandle(scalar.data, tl.int1) if is_truth else scalar)

    interpreter.InterpreterBuilder.create_splat = splat_truth
    if RELEASE > (3, 6):
        return

    # A loop's bound is an array of one element, of which NumPy 2.4 no longer makes an integer.
    patch = interpreter._patch_lang_tensor

    def patch_index(tensor: Any, scope: Any) -> None:
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_index


def current_device() -> int:
    return driver.active.get_current_device()


class Compiled:
    """Compiled code on one device. `run` takes the grid, a stream, `preamble` and all the kernel's arguments."""

    def __init__(self, kernel: Any, device: int) -> None:
        self.kernel, self.stream = kernel, functools.partial(driver.active.get_current_stream, device)
        self.preamble: tuple[Any, ...]
        launcher, settings = kernel.run, (kernel.packed_metadata, None, None, None)  # with nothing for a profiler
        if RELEASE == (3, 6) and not (kernel.metadata.global_scratch_size or kernel.metadata.profile_scratch_size):
            # Its launcher would only add these, and find that there is no scratch memory to allocate.
            modes = launcher.launch_cooperative_grid, launcher.launch_pdl, None, None
            self.run, self.preamble = _unwrapped(launcher.launch), (kernel.function, *modes, *settings)
        else:
            self.run, self.preamble = launcher, (kernel.function, *settings)


def _unwrapped(launch: Any) -> Callable[..., None]:
    """Triton 3.6 finds the TMA descriptors by a loop over all arguments, which takes longer than the launch itself."""
    wrapper = inspect.getclosurevars(launch).nonlocals if inspect.isfunction(launch) else {}
    if not all(wrapper.get("tensordesc_meta", [None])):
        return launch
    inner, encode, types = wrapper["launcher"], driver.active.utils.fill_tma_descriptor, nvidia.TMA_DTYPE_DEVICE_TO_HOST
    descriptors = [
        (nvidia._BASE_ARGS_FORMAT_LEN + index, (x["swizzle"], x["elem_size"], types[x["elem_type"]], x["block_size"]))
        for index, x in zip(sorted(wrapper["tensordesc_indices"]), wrapper["tensordesc_meta"], strict=True)
    ][::-1]

    def run(*given: Any) -> None:
        args = list(given)
        for place, form in descriptors:
            x = args[place]
            known, pointer = x.__dict__.get("encoded", {}), x.base.data_ptr()
            if (fields := known.get(pointer)) is None:
                if len(known) >= _MOST_ADDRESSES:
                    known.clear()
                fields = known[pointer] = encode(pointer, *form, x.shape, x.strides, 0), *x.shape, *x.strides
            args[place : place + 1] = fields
        inner(*args)

    return run


def is_profiled() -> bool:
    """Whether a tool has asked Triton to be told of launches."""
    enter, leave = _knobs.launch_enter_hook, _knobs.launch_exit_hook
    return getattr(enter, "calls", enter) or getattr(leave, "calls", leave)
