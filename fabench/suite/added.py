"""Kernels that are named on the command line, not in a suite's file."""

from collections.abc import Collection, Sequence

from fabench.errors import SuiteError, unknown_name
from fabench.suite import scalars
from fabench.suite.model import KernelSpec
from fabench.suite.names import BUILTIN_KERNELS


def typed_function(name: str, call: str, prepare: str | None = None) -> KernelSpec:
    """Raises ValueError with what it expected."""
    return KernelSpec(
        name=scalars.name(name),
        call=scalars.function(call),
        prepare=prepare and scalars.function(prepare),
        relative_to="cwd",
    )


def added_kernels(flags: Sequence[str], defined: Collection[str]) -> dict[str, KernelSpec | None]:
    """By name, from the values of `--kernel`. None stands for one that is built in, or that the suite defines."""
    added: dict[str, KernelSpec | None] = {}
    for flag in flags:
        name, equals, call = (part.strip() for part in flag.partition("="))
        if flag in defined or flag.lower() in BUILTIN_KERNELS:
            added[flag if flag in defined else flag.lower()] = None
        elif not equals and ":" in flag:
            raise SuiteError(f"--kernel {flag}: give the function a name, as in mine={flag}")
        elif not equals:
            raise SuiteError(f"--kernel: {unknown_name('kernel', flag, [*defined, *BUILTIN_KERNELS])}")
        elif name in defined or name in added or name.lower() in BUILTIN_KERNELS:
            raise SuiteError(f"--kernel {flag}: there is a kernel named {name!r} already; give yours another name")
        else:
            try:
                added[name] = typed_function(name, call)
            except ValueError as error:
                raise SuiteError(f"--kernel {flag}: {error}") from None
    return added
