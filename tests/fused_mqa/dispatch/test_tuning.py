import json

import pytest
import torch

from fused_mqa import KernelConfig, UnsupportedError, attention, explain, fused_mqa_kernel
from tests.fused_mqa.prefill.cases import Case, exact_attention, rel_error


@pytest.fixture
def use_table(tmp_path, monkeypatch, device):
    def write(configs, **fields):
        gpu = torch.cuda.get_device_name() if device == "cuda" else None
        entries = {key: {"config": config} for key, config in configs.items()}
        (tmp_path / "table.json").write_text(json.dumps({"format_version": 1, "gpu": gpu, "entries": entries} | fields))
        monkeypatch.setenv("FUSED_MQA_TUNING", str(tmp_path / "table.json"))

    return write


@pytest.fixture
def qkv(device):
    return Case(4, 100).tensors(device)


@pytest.mark.parametrize(("op", "function"), [("prefill", attention), ("decode", fused_mqa_kernel)])
def test_an_entry_serves_nearby_lengths_unless_the_caller_chooses(op, function, qkv, use_table):
    q, k, v = qkv
    use_table({explain(*qkv, op=op).key: {"block_k": 32}})
    for keys, tuned in ((100, True), (65, True), (64, False)):
        plan = explain(q, k[:, :keys], v[:, :keys], op=op)
        assert (plan.config.block_k == 32) == ("tuned=True" in plan.describe()) == tuned
    assert explain(*qkv, op=op, config=KernelConfig(prefetch=1)).config.block_k != 32
    assert rel_error(function(*qkv), exact_attention(*qkv)) < 1e-3


def test_an_entry_that_the_call_cannot_take_gives_way_to_the_default(qkv, use_table):
    default = explain(*qkv)
    use_table({default.key: {"block_k": 48}})
    assert explain(*qkv) == default


def test_each_precision_and_width_of_v_has_its_own_entry(qkv):
    q, k, v = qkv
    precisions = [{}, {"qk_int8": True}, {"fp8": True}, {"fp8": True, "qk_int8": True}]
    assert len({explain(q, k, v[..., :width], **each).key for each in precisions for width in (64, 128)}) == 8


def test_another_gpus_table_is_ignored_with_a_warning(qkv, use_table):
    default = explain(*qkv)
    use_table({default.key: {"block_k": 32}}, gpu="Another GPU")
    with pytest.warns(UserWarning, match="Another GPU"):
        assert explain(*qkv) == default


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"format_version": 2}, "upgrade"), ({"entries": {"x": {}}}, "lacks 'config'"), ({"entries": []}, "no table")],
)
def test_a_damaged_table_is_an_error_that_no_fallback_hides(fields, message, qkv, use_table, monkeypatch):
    monkeypatch.delenv("FUSED_MQA_FALLBACK")
    use_table({}, **fields)
    with pytest.raises(UnsupportedError, match=f"FUSED_MQA_TUNING.*{message}"):
        attention(*qkv)
