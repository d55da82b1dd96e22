"""A real vLLM with SmolLM2-135M's weights, on our back end and on its own FA3, against the model in float32.

FABENCH_TEST_MODEL names a folder with the weights, for a machine without the hub. The selected engines start together.
"""

import importlib.util
import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import transformers

pytestmark = [pytest.mark.hopper, pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")]

MODEL = os.environ.get("FABENCH_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M")
# Under this budget, steps mix chunks of long prompts, whole short ones and single tokens.
PROMPTS, NEW_TOKENS, BUDGET = [5, 300, 2500, 17, 1100, 2, 33], [48, 40, 24, 9, 32, 48, 1], 1024
USUAL = {
    "model": MODEL,
    "dtype": "bfloat16",
    "skip_tokenizer_init": True,
    "max_model_len": 4096,
    "max_num_seqs": 8,
    "max_num_batched_tokens": BUDGET,
    "enable_prefix_caching": True,
    "gpu_memory_utilization": 0.05,
    "kv_cache_memory_bytes": 2**29,  # so that no engine measures the memory while others take theirs
    "attention_config": {"backend": "CUSTOM"},
    "kernel_config": {"enable_flashinfer_autotune": False, "enable_cutedsl_warmup": False},
}
EAGER, GRAPHS = {"enforce_eager": True}, {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}}
ENGINES = {
    "fa3": EAGER | {"attention_config": {"backend": "FLASH_ATTN", "flash_attn_version": 3}},
    "eager": EAGER,
    "graphs": GRAPHS,
    "compiled": {},  # vLLM's default: whole graphs for decode, and piecewise ones around attention for the rest
    "drafts": GRAPHS | {"speculative_config": {"method": "draft_model", "model": MODEL, "num_speculative_tokens": 3}},
    "fp8_chunks": GRAPHS | {"additional_config": {"fused_mqa_fp8": True}},
    "fp8_cache": GRAPHS | {"kv_cache_dtype": "fp8"},
    "int8_cache": GRAPHS | {"kv_cache_dtype": "int8_per_token_head"},
}
LOCAL = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1"}
LOCAL |= dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], "lo")


def start(name, prompts, folder):
    job = {"arguments": USUAL | ENGINES[name], "prompts": prompts, "new_tokens": NEW_TOKENS}
    (folder / f"{name}.job").write_text(json.dumps(job))
    command = [
        sys.executable,
        "-P",
        Path(__file__).with_name("vllm_engine.py"),
        *(folder / f"{name}.{kind}" for kind in ("job", "json")),
    ]
    # One engine has its core in a further process, as a server does, which must find the plugin by itself.
    environment = os.environ | LOCAL | {"VLLM_ENABLE_V1_MULTIPROCESSING": str(int(name == "compiled"))}
    with (folder / f"{name}.log").open("w") as log:
        return subprocess.Popen(command, env=environment, stdout=log, stderr=log, process_group=0)


@pytest.fixture(scope="module")
def served(request, tmp_path_factory):
    """Gives an engine's results by its name."""
    text = "\n".join(path.read_text() for path in sorted(request.config.rootpath.glob("docs/*.md")))
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(text, verbose=False)["input_ids"]
    prompts = [tokens[2000 * index :][:length] for index, length in enumerate(PROMPTS)]
    selected = [item.callspec.params for item in request.session.items if item.path == request.path]
    names = {name for params in selected for name in params.values()}
    folder = tmp_path_factory.mktemp("vllm")
    processes = {name: start(name, prompts, folder) for name in {"fa3", *names}}

    def results(name):
        with suppress(subprocess.TimeoutExpired):
            processes[name].wait(300)
        assert (folder / f"{name}.json").exists(), (folder / f"{name}.log").read_text()[-6000:]
        return json.loads((folder / f"{name}.json").read_text())

    yield results
    for process in processes.values():
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.fixture(scope="module")
def errors(device):
    """Gives the RMS error of the log-probabilities: of the prompts' tokens, and of the new ones."""
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device)

    @torch.no_grad()
    def of(results):
        prompt, new = [], []
        for each in results:
            ids = torch.tensor(each["tokens"], device=device)
            exact = model(ids[None, :-1]).logits[0].log_softmax(-1).gather(1, ids[1:, None])[:, 0].cpu()
            prompt.append(torch.tensor(each["prompt"]) - exact[: len(each["prompt"])])
            new.append(torch.tensor(each["new"]) - exact[-len(each["new"]) :])
        return rms(torch.cat(prompt)), rms(torch.cat(new))

    return of


def rms(x):
    return float(x.square().mean().sqrt())


def prompt_logprobs(results):
    return torch.tensor([logprob for each in results for logprob in each["prompt"]])


@pytest.mark.parametrize("engine", ["eager", "graphs", "compiled", "drafts"])
def test_log_probabilities_are_as_close_to_float32_as_fa3s(engine, served, errors):
    ours, theirs = served(engine), served("fa3")
    (prompt, new), (fa3_prompt, fa3_new) = errors(ours), errors(theirs)
    apart = prompt_logprobs(ours) - prompt_logprobs(theirs)
    print(f"prompts {prompt:.4f} (FA3 {fa3_prompt:.4f}), new {new:.4f} ({fa3_new:.4f}), from FA3 {rms(apart):.4f}")
    assert len(apart) == sum(PROMPTS) - len(PROMPTS) and any(each["cached"] for each in ours)
    # The engines may choose different new tokens, and there are few of them.
    assert prompt < 1.2 * fa3_prompt and new < 2 * fa3_new
    assert rms(apart) < 1.6 * fa3_prompt and apart.abs().max() < 20 * fa3_prompt


@pytest.mark.parametrize("engine", ["fp8_chunks", "fp8_cache"])
def test_fp8_takes_effect_and_stays_close(engine, served, errors):
    (prompt, new), (fa3_prompt, _) = errors(served(engine)), errors(served("fa3"))
    print(f"prompts {prompt:.4f} (FA3 in 16 bits {fa3_prompt:.4f}), new {new:.4f}")
    assert 1.2 * fa3_prompt < prompt < 0.4 and new < 0.4


@pytest.mark.parametrize(("engine", "other"), [("int8_cache", "fp8_cache")])
def test_the_int8_cache_is_closer_to_float32_than_the_fp8_one(engine, other, served, errors):
    (prompt, new), (fp8_prompt, _) = errors(served(engine)), errors(served(other))
    print(f"prompts {prompt:.4f} (FP8 {fp8_prompt:.4f}), new {new:.4f}")
    assert prompt < fp8_prompt and new < 0.4
