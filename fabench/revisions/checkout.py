"""A revision's files in a folder of their own. The repository, its index and its working tree are only read."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fabench.results import writing
from fabench.revisions.git import GitError, git, listed, succeeds
from fabench.revisions.native import BINARY_SUFFIXES

# Where torch, TVM FFI, FlashInfer, DeepGEMM, TileLang and CuPy keep what they compile. Their keys are names, or miss
# some of the sources. Triton's and Inductor's keys hold all of the code, so revisions share those caches.
CACHE_VARIABLES = (
    *("TORCH_EXTENSIONS_DIR", "TVM_FFI_CACHE_DIR", "FLASHINFER_WORKSPACE_BASE"),
    *("DG_JIT_CACHE_DIR", "TILELANG_CACHE_DIR", "CUPY_CACHE_DIR"),
)
_SUBMODULE_MODE = "160000"


@dataclass(frozen=True)
class Revision:
    label: str  # as typed
    commit: str | None
    repository: Path  # the working tree
    root: Path  # where this revision's files lie
    caches: Path | None = None  # for what it compiles; None leaves the user's own

    @property
    def variables(self) -> dict[str, str]:
        """For its build and its workers."""
        return {name: str(self.caches / name.lower()) for name in CACHE_VARIABLES} if self.caches else {}

    def path_of(self, path: Path) -> Path:
        """Where this revision has a path of the working tree. Any other path stays as it is."""
        return self.root / path.relative_to(self.repository) if self.holds(path) and not self.owns(path) else path

    def holds(self, path: Path) -> bool:
        """Whether a path is the working tree's, which may also hold a virtual environment."""
        return path.is_relative_to(self.repository) and "site-packages" not in path.relative_to(self.repository).parts

    def owns(self, path: Path) -> bool:
        """Whether no other revision has this file."""
        return any(folder and path.is_relative_to(folder) for folder in (self.root, self.caches))

    def working_folder(self) -> Path:
        """Its counterpart of this process's, or else its root."""
        here = Path.cwd().resolve()
        return self.path_of(here) if here.is_relative_to(self.repository) else self.root


def repository_of(folder: Path) -> Path:
    return Path(git(folder, "rev-parse", "--show-toplevel", problem=f"{folder} is in no git repository")).resolve()


def working_tree(repository: Path, scratch: Path | None = None) -> Revision:
    """In place. `scratch` takes its caches."""
    dirty = git(repository, "status", "--porcelain", "--untracked-files=no", problem="git status failed")
    commit = commit_of(repository, "HEAD") + ("-dirty" if dirty else "")
    return Revision("the working tree", commit, repository, repository, scratch and scratch.resolve() / "caches")


def copy_working_tree(repository: Path, scratch: Path) -> Revision:
    """As if its changes were committed, so that a build neither meets the products of an earlier one nor leaves any."""
    tree = working_tree(repository, scratch)
    root = scratch.resolve() / "tree" / repository.name
    with writing(root):
        _copy(repository, root)
    return Revision(tree.label, tree.commit, repository, root, tree.caches)


def check_out(repository: Path, name: str, scratch: Path) -> tuple[Revision, list[str]]:
    """Into the empty or missing folder `scratch`. The list says which submodules are missing, and why."""
    commit, scratch = commit_of(repository, name), scratch.resolve()
    root = scratch / "tree" / repository.name
    with writing(root):
        missing = _check_out(repository, commit, root)
    return Revision(name, commit, repository, root, scratch / "caches"), missing


def commit_of(repository: Path, name: str) -> str:
    problem = f"{name!r} is no revision of {repository}; a shallow clone may need to fetch it"
    return git(
        repository, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{name}^{{commit}}", problem=problem
    )


def submodules(root: Path) -> list[Path]:
    """Those of a checkout, from its root."""
    entries = (entry.partition("\t") for entry in listed(root, "ls-files", "--stage"))
    return [Path(path) for fields, _, path in entries if fields.startswith(_SUBMODULE_MODE)]


def _check_out(source: Path, commit: str, root: Path) -> list[str]:
    """The source writes the files, since it has the filters, such as Git LFS. It may be a submodule's git folder."""
    _borrow(source, commit, root)
    private = {"problem": f"cannot check out {commit}", "GIT_INDEX_FILE": str(root / ".git/index")}
    settings = ("-c", "core.splitIndex=false", "-c", "core.sparseCheckout=false", f"--work-tree={root}")
    folder = f"--git-dir={_git_path(source, '.')}"
    git(root, folder, *settings, "read-tree", commit, **private)
    git(root, folder, *settings, "checkout-index", "--all", "--index", **private)
    return [problem for path in submodules(root) for problem in _check_out_submodule(source, root, path)]


def _check_out_submodule(source: Path, root: Path, path: Path) -> list[str]:
    commit = git(root, "rev-parse", f"HEAD:{path}")
    for folder in _submodule_folders(source, root, path):
        if succeeds(root, f"--git-dir={folder}", "--work-tree=.", "cat-file", "-e", f"{commit}^{{commit}}"):
            in_place = folder == source / path / ".git"
            return _check_out(source / path if in_place else folder, commit, root / path)
    if (source / path).is_dir() and not any((source / path).iterdir()):
        return [f"the submodule {path} is missing, as in the working tree: run `git submodule update --init`"]
    try:
        fetch = ("submodule", "update", "--init", "--recursive", "--", str(path))
        git(root, *fetch, problem=f"the submodule {path} is missing, and cannot be fetched", GIT_TERMINAL_PROMPT="0")
    except GitError as error:
        return [" ".join(str(error).split())]
    return []


def _submodule_folders(source: Path, root: Path, path: Path) -> Iterator[Path]:
    """Where git may have its objects: behind the working tree's copy, or under its name, which outlasts a move."""
    yield source / path / ".git"
    with suppress(GitError):
        for entry in listed(root, "config", "--file", ".gitmodules", "--get-regexp", r"^submodule\..*\.path$"):
            key, _, value = entry.partition("\n")
            if Path(value) == path:
                yield _git_path(source, "modules") / key.removeprefix("submodule.").removesuffix(".path")


def _borrow(source: Path, commit: str, root: Path) -> None:
    """Makes `root` a repository at this commit, over the source's objects: builds ask git for versions."""
    root.mkdir(parents=True, exist_ok=True)
    hashes = _ask(source, "rev-parse", "--show-object-format")
    git(root, "init", "--quiet", "--template=", f"--object-format={hashes}")
    (root / ".git/objects/info/alternates").write_bytes(bytes(_git_path(source, "objects")) + b"\n")
    if (shallow := _git_path(source, "shallow")).is_file():
        shutil.copy(shallow, root / ".git")
    tags = _ask(source, "for-each-ref", "--format=%(objectname) %(refname)", "refs/tags")
    (root / ".git/packed-refs").write_text(tags and f"{tags}\n", errors="surrogateescape")
    git(root, "update-ref", "--no-deref", "HEAD", commit)
    with suppress(GitError):  # a submodule's address may be relative to it
        git(root, "config", "remote.origin.url", _ask(source, "config", "remote.origin.url"))


def _ask(source: Path, *arguments: str) -> str:
    # The git folder of a removed submodule still names its working tree, which git would try to enter.
    return git(source, *([] if (source / ".git").exists() else ["--git-dir=.", "--work-tree=."]), *arguments)


def _git_path(source: Path, name: str) -> Path:
    return (source / _ask(source, "rev-parse", "--git-path", name)).resolve()


def _copy(source: Path, root: Path) -> None:
    _borrow(source, commit_of(source, "HEAD"), root)
    git(root, "read-tree", "HEAD")
    for name in (*listed(source, "ls-files"), *_new_sources(source)):
        path, copy = source / name, root / name
        copy.parent.mkdir(parents=True, exist_ok=True)
        if path.is_symlink() or path.is_file():
            copy.unlink(missing_ok=True)  # a file with a conflict is listed for each of its stages
            shutil.copy2(path, copy, follow_symlinks=False)
        elif (path / ".git").exists():
            _copy(path, copy)


def _new_sources(source: Path) -> list[str]:
    """The files that git neither tracks nor ignores, but for binaries, and new folders that hold one."""
    others = ("ls-files", "--others", "--exclude-standard")
    names = listed(source, *others)
    binaries = [name for name in names if name.endswith(BINARY_SUFFIXES)]
    folders = (name for name in listed(source, *others, "--directory") if name.endswith("/"))
    built = tuple(folder for folder in folders if any(name.startswith(folder) for name in binaries))
    return [name for name in names if not (name.endswith(BINARY_SUFFIXES) or name.startswith(built))]
