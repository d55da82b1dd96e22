"""stored_history_v1.json is format 1 as it was released. It is never written again."""

import shutil
from pathlib import Path

import pytest

from benchmarks.history_search import commit_at
from fabench.errors import RunFolderError
from fabench.results.history import HISTORY_FILE, HistoryFolder, Series, read_history
from fabench.runner.checkouts import definitions_of
from fabench.suite import KernelSpec
from fabench.verdict.history.survey import Digests, Question, Survey

STORED = Path(__file__).with_name("stored_history_v1.json")


def test_format_1_gives_its_steps_with_nothing_left_to_measure():
    series = Series("prefill/seq_len=1K", "fused")
    question = Question([commit_at(at) for at in range(5)], {series: Digests()}, 8)
    survey = Survey(question, read_history(STORED))
    [step] = survey.searches[series].steps
    assert (survey.next_job(), step.before, step.after, round(step.cost.value, 2)) == (None, 1, 3, 1.02)


def test_the_digests_of_a_definition_are_those_that_were_stored():
    spec = KernelSpec(name="mine", call="k.py:attend", build="make")
    assert definitions_of(spec) == {"", "6d4140215d0c", "a268c447be8d"}


def test_one_writer_stores_what_the_next_reads(tmp_path):
    with HistoryFolder(tmp_path) as folder:
        folder.store(read_history(STORED))
        with pytest.raises(RunFolderError, match="another fabench is writing"):
            HistoryFolder(tmp_path)
    with HistoryFolder(tmp_path) as folder:
        assert folder.history == read_history(STORED)


def test_what_a_later_release_adds_is_ignored(tmp_path):
    (tmp_path / "later.json").write_text(STORED.read_text().replace('"kernel"', '"more": 1, "kernel"'))
    assert read_history(tmp_path / "later.json") == read_history(STORED)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"format_version": 1', '"format_version": 2', "upgrade fabench"),
        ("\n]}", "", "damaged"),
        ('"machine": 0', '"machine": 7', "damaged: .*its machine"),
        ('"cost": [', '"cost": [-', "damaged: measurements.0.cost"),
        ('"commit": "0', '"commit": "--', "damaged: measurements.0.attempts"),
    ],
)
def test_a_file_that_cannot_be_read_is_kept_unless_forced(tmp_path, old, new, words):
    path = Path(shutil.copy(STORED, tmp_path / HISTORY_FILE))
    path.write_text(text := STORED.read_text().replace(old, new))
    with pytest.raises(RunFolderError, match=words):
        HistoryFolder(tmp_path)
    assert path.read_text() == text
    with HistoryFolder(tmp_path, force=True) as folder:
        assert folder.history.measurements == ()
