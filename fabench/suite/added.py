"""Kernels that are named on the command line, not in a suite's file."""

import re
from collections.abc import Collection, Sequence

from fabench.errors import SuiteError, unknown_name
from fabench.suite import scalars
from fabench.suite.model import KernelSpec
from fabench.suite.names import BUILTIN_KERNELS

_ROLES = ("plan", "prepare", "build")


def typed_function(name: str, typed: str) -> KernelSpec:
    """`typed` is a function, and may go on as in `k.py:run,plan=k.py:plan`. Raises ValueError with what it expected."""
    call, *others = re.split(rf",\s*({'|'.join(_ROLES)})=", typed)
    roles = dict(zip(others[::2], map(str.strip, others[1::2]), strict=True))
    if 2 * len(roles) < len(others):
        raise ValueError(f"expected each of {', '.join(_ROLES)} at most once")
    keys = {role: (scalars.command if role == "build" else scalars.function)(text) for role, text in roles.items()}
    keys |= {"name": scalars.name(name), "call": scalars.function(call.strip()), "relative_to": "cwd"}
    return KernelSpec.model_validate(keys)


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
