"""A suite with the user's files that it needs, on its way to another machine."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from fabench.errors import MachineError
from fabench.revisions.imports import is_installed
from fabench.revisions.native import NATIVE_SUFFIXES
from fabench.runner.building import command_of, kernels_of
from fabench.runner.sources import code_files, code_sources, input_files, input_sources
from fabench.suite import KernelSpec, Suite

_TUNING = "FUSED_MQA_TUNING"
_SETTINGS = ("FUSED_MQA_", "FABENCH_")


@dataclass(frozen=True)
class Shipment:
    """Paths are absolute, and those of the machine that packed it."""

    suite: Suite
    movable: dict[str, KernelSpec]  # its kernels, for a machine that unpacks their files elsewhere
    sources: dict[str, str]  # the digests that a machine must arrive at
    files: dict[Path, bytes]
    cwd: Path
    import_roots: tuple[Path, ...]  # of modules that were found by PYTHONPATH or an editable install
    variables: dict[str, str]

    @classmethod
    def pack(cls, suite: Suite) -> Self:
        suite = suite.model_copy(update={"folder": suite.resolve(".").resolve()})
        code = {path: name for path, name in code_files(suite).items() if path.is_file() and not is_installed(path)}
        # A CUDA file's headers are named in no Python file.
        folders = {path.parent for path in code if path.suffix in NATIVE_SUFFIXES}
        paths = [*code, *(path for folder in folders for path in folder.iterdir() if path.suffix in NATIVE_SUFFIXES)]
        paths += input_files(suite).values()
        # A mask's name is part of its case's id, so it is also shipped under that name, which may be a link.
        places = {target.rpartition(":")[0] for case in suite.cases for target in case.functions}
        paths += [suite.resolve(place) for place in places if place.endswith(".py")]
        variables = {name: value for name, value in os.environ.items() if name.startswith(_SETTINGS)}
        if table := variables.get(_TUNING):
            variables[_TUNING] = os.path.abspath(table)
            paths.append(Path(table))
        roots = {Path(str(path).removesuffix(name)) for path, name in code.items() if str(path).endswith(f"/{name}")}
        return cls(
            suite=suite,
            movable={name: _named_from_home(suite, spec) for name, spec in suite.kernels.items()},
            sources=code_sources(suite) | input_sources(suite),
            files={Path(os.path.abspath(path)): path.read_bytes() for path in paths if path.is_file()},
            cwd=Path.cwd(),
            import_roots=tuple(sorted(roots - {suite.resolve("."), Path.cwd()})),
            variables=variables,
        )

    def unpack(self, scratch: Path) -> Suite:
        """Sets this process up for the suite that it returns.

        A machine that has the same files in the same places uses those, and so whatever lies beside them. Another gets
        them under `scratch`.
        """
        in_place = self.cwd.is_dir() and all(_holds(path, content) for path, content in self.files.items())

        def moved(path: Path) -> Path:
            return path if in_place else scratch / path.relative_to(path.anchor)

        suite = self.suite
        if not in_place and (built := [spec.name for spec in kernels_of(suite) if command_of(spec)]):
            raise MachineError(
                f"{built[0]} is built where the sweep starts, and this node does not see those files. "
                "Every node needs the repository at the same path, as on a shared file system"
            )
        if not in_place:
            for folder in (self.cwd, suite.resolve("."), *(path.parent for path in self.files)):
                moved(folder).mkdir(parents=True, exist_ok=True)
            for path, content in self.files.items():
                moved(path).write_bytes(content)
            suite = suite.model_copy(update={"folder": moved(suite.resolve(".")), "kernels": self.movable})
        os.chdir(moved(self.cwd))
        os.environ.pop(_TUNING, None)
        os.environ.update(self.variables)
        if table := self.variables.get(_TUNING):
            os.environ[_TUNING] = str(moved(Path(table)))
        if roots := [str(moved(root)) for root in self.import_roots]:
            sys.path[:0] = roots
            os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*roots, os.environ.get("PYTHONPATH")]))
        return suite

    def check(self, sources: dict[str, str], machine: str) -> None:
        if others := [name for name, digest in self.sources.items() if sources.get(name) != digest]:
            raise MachineError(f"{machine} lacks {', '.join(others)}, or has another version. Install the same there")


def _named_from_home(suite: Suite, spec: KernelSpec) -> KernelSpec:
    """An absolute path, or one through a link, would not lead to the unpacked file."""
    home, targets = suite.home_of(spec).resolve(), {}
    for key, target in (("call", spec.call), ("plan", spec.plan), ("prepare", spec.prepare)):
        place, _, function = (target or "").rpartition(":")
        if place.endswith(".py"):
            targets[key] = f"{os.path.relpath((home / Path(place).expanduser()).resolve(), home)}:{function}"
    return spec.model_copy(update=targets)


def _holds(path: Path, content: bytes) -> bool:
    return os.access(path, os.R_OK) and path.is_file() and path.read_bytes() == content
