"""A real vLLM on tiny models with seeded weights: each feature on our back end, and on one of vLLM's own.

Each selected feature has a process, which runs its engines one after the other.
"""

import importlib.util
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.fused_mqa.integrations import vllm_features
from tests.fused_mqa.integrations.vllm_features import FEATURES, LOCAL, MODES, NEW_TOKENS

pytestmark = [pytest.mark.hopper, pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")]

AT_ONCE, TIMEOUT_S = 6, 600
# Of the log-probabilities, whose own spread is about 1. Two right back ends in bfloat16 are some 0.01 apart.
MOST_RMS, MOST_APART = 0.05, 0.3


@pytest.fixture(scope="module")
def served(request, tmp_path_factory):
    """Gives the results of a feature's engines, by their names."""
    root = tmp_path_factory.mktemp("vllm")

    def run(name, mode):
        (folder := root / f"{name}-{mode}").mkdir()
        command = [sys.executable, "-m", vllm_features.__name__, name, mode, folder]
        with (folder / "log").open("w") as log:
            where = {"cwd": request.config.rootpath, "env": os.environ | LOCAL}
            subprocess.run(command, **where, stdout=log, stderr=log, timeout=TIMEOUT_S, check=False)
        files = {engine: folder / f"{engine}.json" for engine in vllm_features.engines_of(FEATURES[name])}
        assert all(path.exists() for path in files.values()), (folder / "log").read_text()[-6000:]
        return {engine: json.loads(path.read_text()) for engine, path in files.items()}

    selected = [item.callspec.params for item in request.session.items if item.path == request.path]
    with ThreadPoolExecutor(AT_ONCE) as pool:
        jobs = {(each["name"], each["mode"]): pool.submit(run, each["name"], each["mode"]) for each in selected}
        yield lambda name, mode: jobs[name, mode].result()
        pool.shutdown(cancel_futures=True)


def differences(one, other):
    """Of the prompts' tokens; and of the new ones without and with the prefix cache, until the engines part ways."""
    prompt, fresh, cached = [], [], []
    for a, b in zip(one["requests"], other["requests"], strict=True):
        prompt += [x - y for x, y in zip(a["prompt"], b["prompt"], strict=True)]
        alike = [place for place in range(NEW_TOKENS) if a["tokens"][:place] == b["tokens"][:place]]
        (cached if a["cached"] else fresh).extend(a["new"][place] - b["new"][place] for place in alike)
    return {"prompts": torch.tensor(prompt), "new": torch.tensor(fresh), "after a cached prefix": torch.tensor(cached)}


def rms(x):
    return float(x.square().mean().sqrt())


@pytest.mark.parametrize("name", FEATURES)
@pytest.mark.parametrize("mode", MODES)
def test_log_probabilities_agree_with_vllms_own_back_end(name, mode, served):
    engines = served(name, mode)
    ours, theirs = engines["ours"], engines["theirs"]
    apart = differences(ours, engines.get("unrounded", theirs))
    print(*(f"{part}: {rms(x):.4f}, at most {x.abs().max():.3f}, of {len(x)}" for part, x in apart.items()), sep="; ")
    print(f"{len(ours['compiled_at_start'])} kernels; accepted drafts: {ours['accepted']} and {theirs['accepted']}")
    if "unrounded" in engines:
        their_error = rms(differences(theirs, engines["unrounded"])["prompts"])
        print(f"vLLM's own rounding: {their_error:.4f}")
        assert rms(apart["prompts"]) < 1.2 * their_error
    assert {own.split(".")[0] for own in ours["implementations"]} == {"fused_mqa"}
    assert {own.split(".")[0] for own in theirs["implementations"]} == {"vllm"}
    assert ours["compiled_at_start"] and ours["compiled_in_all"] == ours["compiled_at_start"]
    assert (ours["accepted"] > NEW_TOKENS) == bool(FEATURES[name].drafts)
    for x in apart.values():
        assert len(x) > 8 and rms(x) < MOST_RMS and x.abs().max() < MOST_APART
