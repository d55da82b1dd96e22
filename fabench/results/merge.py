"""Joining the shards of one sweep into one run."""

from collections.abc import Sequence
from pathlib import Path

from fabench.errors import RunFolderError
from fabench.results.compatibility import differences
from fabench.results.info import RunInfo
from fabench.results.reader import read_info, read_lines
from fabench.results.run import Run
from fabench.results.writer import RunWriter


def merge_runs(folders: Sequence[Path], out: Path, *, force: bool = False) -> Run:
    """A run that lacks shards passes no gate, but can be merged again with them."""
    if any(out.resolve() == folder.resolve() for folder in folders):
        raise RunFolderError(f"{out} is one of the runs to merge; choose another --out")
    infos = [read_info(folder) for folder in folders]
    info = _merged_info(folders, infos)
    shards = [read_lines(folder, shard_info) for folder, shard_info in zip(folders, infos, strict=True)]
    with RunWriter(out, info, force=force) as writer:
        for lines in shards:
            writer.add_stored(lines.records, lines.profiles)
        return writer.run()


def _merged_info(folders: Sequence[Path], infos: Sequence[RunInfo]) -> RunInfo:
    first = infos[0]
    count = first.selection.shard_count
    holders: dict[int, Path] = {}
    loaded: dict[str, str] = {}  # a file may be loaded for the cases of only some shards
    for folder, info in zip(folders, infos, strict=True):
        changes = differences(first.model_copy(update={"loaded": loaded}), info)
        loaded = loaded | info.loaded
        if info.selection.shard_count != count:
            changes.append(f"the number of shards differs ({count} and {info.selection.shard_count})")
        if (commit := info.environment.git_commit) != first.environment.git_commit:
            changes.append(f"the git commit differs ({first.environment.git_commit} and {commit})")
        if changes:
            raise RunFolderError(f"cannot merge {folders[0]} and {folder}: {'; '.join(changes)}")
        for shard in info.selection.shards:
            if shard in holders:
                raise RunFolderError(f"cannot merge {holders[shard]} and {folder}: both hold shard {shard}/{count}")
            holders[shard] = folder
    whole = len(holders) == count
    shards = {"shards": (1,), "shard_count": 1} if whole else {"shards": tuple(sorted(holders))}
    created = max(info.created for info in infos)
    cards = {info.environment.card for info in infos}
    environment = first.environment.model_copy(update={"card": cards.pop() if len(cards) == 1 else None})
    selection = first.selection.model_copy(update=shards)
    keys = {"selection": selection, "created": created, "environment": environment, "loaded": loaded, "merged": True}
    return first.model_copy(update=keys)
