from pathlib import Path

import pytest

from fabench.errors import FabenchError
from fabench.revisions.commits import commits_between, existing, split_range
from tests.cli.repositories import commit, git


@pytest.fixture
def ids(tmp_path, monkeypatch):
    """main is root, left, merge, last; the merge brings one and two, which branch off root."""
    monkeypatch.chdir(tmp_path)
    made = {name: commit({name: ""}, subject=name) for name in ("root", "left")}
    git("branch", "-M", "main")
    git("switch", "-qc", "feature", made["root"])
    made |= {name: commit({name: ""}, subject=name) for name in ("one", "two")}
    git("switch", "-q", "main")
    git("merge", "-qm", "merge", "feature")
    return made | {"last": commit({"last": ""}, subject="last")}


@pytest.mark.parametrize(
    ("first", "last", "line"),
    [
        ("root", "last", "root left merge last"),
        ("one", "last", "one two merge last"),
        ("left", "two", "root one two"),
    ],
)
def test_a_range_is_one_line_of_first_parents_where_those_lead_to_its_start(ids, first, last, line):
    assert [each.subject for each in commits_between(Path(), ids[first], ids[last])] == line.split()


def test_a_commit_has_its_subject_and_tags_whatever_git_is_set_to_show(ids):
    for setting in (("log.decorate", "full"), ("color.ui", "always"), ("i18n.logOutputEncoding", "latin1")):
        git("config", *setting)
    commit({"main": "a file with the branch's name"}, subject="Größe %H\nand more\n\nThe body")
    git("tag", "-am", "A release", "v1")
    last = commits_between(Path(), "main~", "main")[-1]
    assert (last.subject, last.tags, last.parents) == ("Größe %H and more", ("v1",), (ids["last"],))
    assert existing(Path(), ["0" * 40, last.id]) == [last]


def test_what_is_no_range_is_refused(ids):
    assert split_range("v1..") == ("v1", "HEAD")
    git("switch", "-q", "--orphan", "other")
    commit({"other": ""})
    for text, words in [
        *((each, "two dots") for each in ("main", "main...other", "..main")),
        ("main..main", "holds no commit"),
        ("main..main~", r"comes first: main~\.\.main"),
        ("main..other", "no commit in common"),
        ("--all..main", "is no revision"),
    ]:
        with pytest.raises(FabenchError, match=words):
            commits_between(Path(), *split_range(text))
