"""`fabench tune`, from its parsed flags to its exit code."""

import json
import os
import shlex
from pathlib import Path
from typing import Any

from fabench.cli.commands import chosen_cases
from fabench.errors import Exit, FabenchError
from fabench.results.files import check_out_file, write_file
from fabench.runner import tuner, variants
from fabench.runner.building import build_in_place
from fabench.runner.progress import remark
from fabench.suite import Selection, Suite


def tune_suite(suite: Suite, selection: Selection, *, out: Path, force: bool, device: str | None) -> int:
    """The table is written with each winner, so an interrupt keeps what was found and leaves no empty one."""
    check_out_file(out, "tuning.json", force)
    os.environ.pop("FUSED_MQA_TUNING", None)  # gains are over the built-in choice
    cases = chosen_cases(suite, selection)
    environment, searches = tuner.start(suite, cases, device)
    races = variants.races(suite, cases)
    if not (searches or races):
        raise FabenchError(
            "nothing to tune: that takes a kernel with a list in its `args` or settings, "
            "or a prefill or decode case on a fused kernel that sets no tiles"
        )
    if races:
        build_in_place(suite, [race.case for race in races])
    if environment.device == "cpu":
        remark("warning: times on a CPU are no speed result, and no GPU will use this table")
    entries: dict[str, Any] = {}
    table: dict[str, Any] = {
        "format_version": 1,
        "gpu": environment.gpu,
        "versions": environment.versions,
        "entries": entries,
    }

    def store() -> None:
        write_file(out, json.dumps(table, indent=1) + "\n")

    for search in tuner.run(suite, searches, device):
        if search.best and search.gain:
            entries[search.space.key] = {"config": search.best, "speedup": round(search.gain, 4)}
            store()
        print(search.describe(), flush=True)
    for race in variants.run(suite, races, device):
        if race.podium:
            best = suite.kernel(race.podium[0].kernel)
            winner = {"case_id": race.case.case_id, "kernel": race.kernel, "settings": best.args | best.options}
            table.setdefault("variants", []).append(winner | {"latency_us": race.podium[0].latency_us})
            store()
        print(race.describe(), flush=True)
    if searches:
        store()
        setting = f"FUSED_MQA_TUNING={shlex.quote(str(out))}"
        remark(f"{len(entries)} of {len(searches)} searches beat the default. Set {setting}")
    if any(each.faults for each in searches) or any(each.faults for each in races):
        return Exit.FAILED
    if idle := sorted({race.kernel for race in races} - {race.kernel for race in races if race.podium}):
        raise FabenchError(f"no variant of {', '.join(idle)} ran on any case")
    return Exit.OK
