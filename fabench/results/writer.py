"""Writing a run folder as the sweep goes, so that a kill loses at most the case in flight."""

import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from fabench.errors import RunFolderError
from fabench.results.codec import decode_line, encode_info, encode_line
from fabench.results.compatibility import changed_sources, differences
from fabench.results.digests import edited_files
from fabench.results.files import check_writable, write_file, writing
from fabench.results.info import RunInfo
from fabench.results.launches import LaunchProfile
from fabench.results.locking import lock
from fabench.results.ownership import check_replaceable, free_path, is_report, own_plots, own_profile_files
from fabench.results.reader import INFO_FILE, MAX_INFO_BYTES, RESULTS_FILE, read_info, read_lines, read_run
from fabench.results.record import Profile, Record, with_statistics
from fabench.results.run import Run
from fabench.results.table import CSV_FILE

_REPORT_FILES = (CSV_FILE, "report.md", "report.html", "junit.xml")


class RunWriter:
    """The only writer of a run folder until it is closed. The system frees the lock when the process dies."""

    def __init__(self, folder: Path, info: RunInfo, *, force: bool = False, resume: bool = False) -> None:
        self.folder = folder
        self.info = info
        self._path = folder / RESULTS_FILE
        self._records: list[Record] = []
        self._profiles: list[Profile | LaunchProfile] = []
        if os.path.isfile(folder):
            raise RunFolderError(f"{folder} is a file, not a folder")
        with writing(self._path):
            folder.mkdir(parents=True, exist_ok=True)
            self._file = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
        try:
            lock(self._file, self.folder)
            if resume and (folder / INFO_FILE).exists():
                self._resume()
            else:
                self._start(force)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        os.close(self._file)

    def run(self) -> Run:
        """All that is stored so far, as `read_run` would give it."""
        return Run(self.info, self._records, self._profiles, self.folder)

    def add_case(self, records: Sequence[Record]) -> list[Record]:
        """Stores a record for every kernel of one case, and returns them with latency and speedup filled in.

        A case that is added again replaces its earlier records.
        """
        case = records[0].case
        expected = [(case.case_id, kernel) for kernel in self.info.suite.workload(case.workload).kernels]
        if sorted((record.case_id, record.kernel) for record in records) != sorted(expected):
            raise ValueError(f"{case.case_id} needs exactly one record for each kernel of its workload")
        # Statistics come from the samples as stored, so that a reader can work out the same figures.
        stored = _as_stored(with_statistics(_as_stored(records)))
        self.add_stored(stored, ())
        return stored

    def add_loaded(self, loaded: Mapping[str, str]) -> None:
        """Before the records that those files gave."""
        if changed := changed_sources(self.info.loaded, loaded):
            raise RunFolderError(f"{', '.join(changed)} changed since the run began. Undo that, or start again")
        if loaded.keys() - self.info.loaded.keys():
            self.info = self.info.model_copy(update={"loaded": {**self.info.loaded, **loaded}})
            write_file(self.folder / INFO_FILE, encode_info(self.info))

    def add_profile(self, profile: Profile | LaunchProfile) -> None:
        self.add_stored((), [type(profile).model_validate_json(encode_line(profile))])

    def add_stored(self, records: Sequence[Record], profiles: Sequence[Profile | LaunchProfile]) -> None:
        """Appends lines that were read from a run, as they are."""
        self._append(b"".join([*map(encode_line, records), *map(encode_line, profiles)]))
        self._records += records
        self._profiles += profiles

    def _append(self, lines: bytes) -> None:
        with writing(self._path):
            size = os.fstat(self._file).st_size
            try:
                while lines:
                    lines = lines[os.write(self._file, lines) :]
                os.fsync(self._file)
            except BaseException:
                os.ftruncate(self._file, size)
                raise

    def _start(self, force: bool) -> None:
        taken = [self.folder / name for name in (INFO_FILE, *_REPORT_FILES) if os.path.lexists(self.folder / name)]
        has_results, is_run = os.fstat(self._file).st_size > 0, self._holds_a_run()
        if not force and is_run:
            raise RunFolderError(
                f"{self.folder} already holds a run; finish it with --resume, or replace it with --force"
            )
        if not force and (taken or has_results):
            if not has_results:
                self._path.unlink()
            names = ", ".join(path.name for path in taken) or RESULTS_FILE
            raise RunFolderError(
                f"{self.folder} holds {names}, which a run would replace; "
                "choose another --out, or give --force, which adds -kept to such a file's name"
            )
        if len(info := encode_info(self.info)) > MAX_INFO_BYTES:
            raise RunFolderError(f"the suite is too large to store: {INFO_FILE} may be {MAX_INFO_BYTES >> 20} MiB")
        with writing(self.folder):
            if is_run:
                taken.remove(self.folder / INFO_FILE)  # replaced last, so that a kill still leaves a run
                for path in (*own_plots(self.folder), *self._profile_files()):
                    path.unlink()
            elif has_results:
                shutil.copyfile(self._path, _kept(self._path))  # a rename would take the lock along
            for path in taken:
                if is_run and is_report(path):
                    path.unlink()
                else:
                    path.rename(_kept(path))
            os.ftruncate(self._file, 0)
        write_file(self.folder / INFO_FILE, info)

    def _profile_files(self) -> set[Path]:
        """Those that the run in the folder lists, as far as it can be read."""
        try:
            return own_profile_files(self.folder, read_run(self.folder).launch_profiles.values())
        except RunFolderError:
            return set()

    def _holds_a_run(self) -> bool:
        try:
            read_info(self.folder)
        except RunFolderError:
            return False
        return True

    def _resume(self) -> None:
        stored = read_info(self.folder)
        changes = differences(stored, self.info)
        edits = [f"{name} has changed" for name in edited_files(self.info.suite, stored.loaded)]
        changes += [edit for edit in edits if edit not in changes]
        before, now = stored.selection, self.info.selection
        if (before.shards, before.shard_count) != (now.shards, now.shard_count):
            changes.append("--shard differs")
        if changes:
            raise RunFolderError(f"cannot resume {self.folder}: {'; '.join(changes)}. --force starts it again")
        check_replaceable(self.folder, _REPORT_FILES)  # now, and not when the GPU's time is spent
        if stored.environment.card not in (None, self.info.environment.card):  # its times are now from two
            stored = stored.model_copy(update={"environment": stored.environment.model_copy(update={"card": None})})
            write_file(self.folder / INFO_FILE, encode_info(stored))
        self.info = stored.model_copy(update={"suite": self.info.suite})  # which knows where its files lie
        self._records, profiles, whole_bytes = read_lines(self.folder, stored)
        # A failed profile is tried again: its cause, such as a missing permission, may be mended by now.
        self._profiles = [profile for profile in profiles if profile.status == "ok"]
        with writing(self._path):
            os.ftruncate(self._file, whole_bytes)
        if whole_bytes and os.pread(self._file, 1, whole_bytes - 1) != b"\n":
            self._append(b"\n")


def check_free(folder: Path, force: bool) -> None:
    """For a run that is stored only once it is measured."""
    check_writable(folder / INFO_FILE)
    taken = [name for name in (INFO_FILE, RESULTS_FILE, *_REPORT_FILES) if os.path.lexists(folder / name)]
    if taken and not force:
        raise RunFolderError(f"{folder} already holds {taken[0]}; choose another --out, or replace it with --force")


def _kept(path: Path) -> Path:
    return free_path(path.with_stem(f"{path.stem}-kept"))


def _as_stored(records: Sequence[Record]) -> list[Record]:
    lines = (decode_line(encode_line(record), {record.case_id: record.case}) for record in records)
    return [line for line in lines if isinstance(line, Record)]
