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

    def opened(self, grid: tuple[int, ...], arguments: tuple[Any, ...]) -> tuple[Any, list[Any], list[Any]]:
        """A launch as a function and a list of its arguments, of which the fourth is to be a stream.

        For each TMA descriptor it also gives a place in that list, its tensor, and what makes the entry of an address.
        """
        run, forms = (self.run.inner, self.run.forms) if isinstance(self.run, _Encoding) else (self.run, {})
        opened: list[Any] = []
        given: Any = *grid, 0, *self.preamble, *arguments
        descriptors = []
        for place, x in enumerate(given):
            if place in forms:
                descriptors.append((len(opened), x.base, functools.partial(_encoded, x, forms[place])))
                opened += None, *x.shape, *x.strides
                continue
            if hasattr(x, "block_shape"):
                descriptors.append((len(opened), x.base, functools.partial(_moved, x)))
            opened.append(x)
        return run, opened, descriptors


class _Encoding:
    """Triton 3.6 finds the TMA descriptors by a loop over all arguments, which takes longer than the launch itself."""

    def __init__(self, inner: Any, forms: dict[int, tuple[Any, ...]]) -> None:
        self.inner, self.forms, self._last_first = inner, forms, sorted(forms.items(), reverse=True)

    def __call__(self, *given: Any) -> None:
        args = list(given)
        for place, form in self._last_first:
            x = args[place]
            args[place : place + 1] = _encoded(x, form, x.base.data_ptr()), *x.shape, *x.strides
        self.inner(*args)


def _unwrapped(launch: Any) -> Any:
    wrapper = inspect.getclosurevars(launch).nonlocals if inspect.isfunction(launch) else {}
    if not all(wrapper.get("tensordesc_meta", [None])):
        return launch
    types, first = nvidia.TMA_DTYPE_DEVICE_TO_HOST, nvidia._BASE_ARGS_FORMAT_LEN
    forms = {
        first + index: (x["swizzle"], x["elem_size"], types[x["elem_type"]], x["block_size"])
        for index, x in zip(sorted(wrapper["tensordesc_indices"]), wrapper["tensordesc_meta"], strict=True)
    }
    return _Encoding(wrapper["launcher"], forms)


def _encoded(descriptor: Any, form: tuple[Any, ...], address: int) -> Any:
    known = descriptor.__dict__.get("encoded", {})
    if (encoded := known.get(address)) is None:
        if len(known) >= _MOST_ADDRESSES:
            known.clear()
        encode = driver.active.utils.fill_tma_descriptor
        encoded = known[address] = encode(address, *form, descriptor.shape, descriptor.strides, 0)
    return encoded


def _moved(descriptor: Any, address: int) -> Any:
    descriptor.base.pointer = address
    return descriptor


def is_profiled() -> bool:
    """Whether a tool has asked Triton to be told of launches."""
    enter, leave = _knobs.launch_enter_hook, _knobs.launch_exit_hook
    return getattr(enter, "calls", enter) or getattr(leave, "calls", leave)
