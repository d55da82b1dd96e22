"""Checking a revision out, with its submodules."""

import shutil
from pathlib import Path

import pytest

from fabench.revisions.checkout import check_out, copy_working_tree
from fabench.revisions.diff import changed_files
from tests.cli.repositories import commit, git, snapshot, write


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """Its first revision with the submodules is tagged v1. `library` has one of its own."""
    monkeypatch.chdir(tmp_path)
    commit({"inner.h": "inner"}, "inner")
    commit({"a.cu": "1", "b.cu": ""}, "library")
    git("-C", "library", "submodule", "add", "../inner", "inner")
    commit({}, "library")
    commit({"k.py": "", ".gitignore": "*.log"}, "repo")
    monkeypatch.chdir("repo")
    git("submodule", "add", "../library", "third party/ü")
    git("submodule", "update", "--init", "--recursive")
    commit({})
    git("tag", "v1")
    return Path.cwd()


def texts(root):
    return [(root / "third party/ü" / name).read_text() for name in ("a.cu", "inner/inner.h")]


def test_a_checkout_has_its_submodules_and_its_version_and_the_repository_is_only_read(
    repository, tmp_path, monkeypatch
):
    commit({"a.cu": "2"}, "third party/ü")
    commit({})
    before = snapshot()
    with monkeypatch.context() as hook:
        hook.setenv("GIT_DIR", str(repository / ".git"))
        (old, missing), (new, _) = (check_out(repository, name, tmp_path / name) for name in ("v1", "HEAD"))
    assert (texts(old.root), texts(new.root), missing) == (["1", "inner"], ["2", "inner"], [])
    assert git("-C", old.root, "describe", "--tags", "--dirty") == "v1\n"
    assert changed_files(old, new, against_working_tree=False) == [Path("third party/ü/a.cu")]
    assert snapshot() == before


def test_a_submodule_that_was_removed_since_comes_from_gits_own_copy(repository, tmp_path):
    git("rm", "-q", "third party/ü")
    commit({})
    shutil.rmtree(tmp_path / "library")
    revision, missing = check_out(repository, "v1", tmp_path / "old")
    assert (texts(revision.root), missing) == (["1", "inner"], [])


def test_a_shallow_clone_fetches_a_submodules_older_commit_or_says_that_it_cannot(repository, tmp_path, monkeypatch):
    commit({"a.cu": "2"}, "../library")
    git("submodule", "update", "--remote")
    commit({})
    git("clone", "--depth=2", "--recurse-submodules", "--shallow-submodules", repository.as_uri(), "../clone")
    _, [missing] = check_out(tmp_path / "clone", "HEAD~", tmp_path / "refused")
    assert "the submodule third party/ü is missing, and cannot be fetched" in missing
    monkeypatch.setenv("GIT_ALLOW_PROTOCOL", "file")
    revision, missing = check_out(tmp_path / "clone", "HEAD~", tmp_path / "old")
    assert (texts(revision.root), missing) == (["1", "inner"], [])


def test_a_copy_of_the_working_tree_has_its_edits_and_new_files_and_no_products(repository, tmp_path):
    products = dict.fromkeys(["old.so", "build.log", "target/__init__.py", "target/_C.so"], "")
    write({"third party/ü/a.cu": "edited", "new/new.cu": "", **products})
    Path("k.py").unlink()
    root = copy_working_tree(repository, tmp_path / "new").root
    assert texts(root) == ["edited", "inner"]
    assert {path.name for path in root.iterdir()} == {".git", ".gitignore", ".gitmodules", "third party", "new"}
