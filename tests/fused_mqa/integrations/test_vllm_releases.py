"""The stand-in for vLLM, and our subclasses of its classes, against what `vllm_wheels.py` read from the real wheels."""

import dataclasses
import enum
import functools
import inspect
import json
import sys
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.fused_mqa.integrations import fake_vllm, fake_vllm_latent
from tests.fused_mqa.integrations.fake_vllm import RELEASES
from tests.fused_mqa.integrations.vllm_wheels import ABSTRACT, FACTS

_MLA = "vllm.model_executor.layers.attention.mla_attention"
_OUR_CLASSES = {
    "attention": ("FusedMqaBackend", "FusedMqaBuilder", "FusedMqaImpl", "NarrowValuesBackend"),
    "latent": ("LatentBackend", "LatentBuilder", "LatentImpl"),
    "latent_prefill": ("LatentPrefillBackend",),
    "sparse": ("SparseBackend", "SparseBuilder", "SparseImpl"),
}
_STANDS_FOR = {"NarrowValuesBackend": "vllm.v1.attention.backends.flash_attn_diffkv:FlashAttentionDiffKVBackend"}
_OURS_ALONE = {"warm"}
_CALLED_BY_KEYWORD = {"_build_decode", "run_prefill_context_chunk", "LatentImpl.__init__", "SparseImpl.__init__"}


def records(release):
    """The objects that the stand-in makes without a class, each under the real class that it stands for."""
    config, table = fake_vllm.config(), torch.zeros(1, 1)
    configs = {
        f"vllm.config:{name.title().replace('_', '')}": part
        for name, part in vars(config).items()
        if isinstance(part, SimpleNamespace)
    }
    layer = fake_vllm.layer(SimpleNamespace(kv_cache_dtype="auto"))
    del layer._k_scale, layer._v_scale  # which a function outside its class gives it
    context = (
        {f"{_MLA}:MLACommonPrefillMetadata.ChunkedContextMetadata": fake_vllm_latent.context26(None, None)}
        if release == "0.26"
        else {f"{_MLA}:MLACommonPrefillMetadata.ContextChunk": fake_vllm_latent.context36(*[None] * 4)}
    )
    spec = fake_vllm.spec(1, 8, 8, torch.half, release)
    sparse = "vllm.v1.attention.backends.mla.flashattn_mla_sparse:FlashAttnMLASparseMetadata"
    return {
        **configs,
        **context,
        "vllm.config:VllmConfig": config,
        "vllm.model_executor.layers.attention.attention:Attention": layer,
        f"{_MLA}:MLAAttention": SimpleNamespace(**vars(layer), prefill_backend=None),
        "vllm.v1.attention.backend:AttentionLayer": SimpleNamespace(_q_scale=1, _k_scale=1, _v_scale=1),
        "vllm.v1.attention.backend:CommonAttentionMetadata": fake_vllm.common_metadata([1], [1], table),
        "vllm.v1.attention.backends.flash_attn:FlashAttentionMetadata": fake_vllm.metadata([1], [1], table),
        f"vllm.v1.kv_cache_interface:{'Full' * (release == '0.26')}AttentionSpec": spec,
        f"{_MLA}:MLACommonPrefillMetadata": fake_vllm_latent.prefill_metadata(None, None),
        sparse: fake_vllm_latent.sparse_metadata(None, None),
    }


def signature(function):
    """As `vllm_wheels` spells it."""
    stars = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    own = [x for x in inspect.signature(function).parameters.values() if x.name not in ("self", "cls")]
    return f"({', '.join(stars.get(x.kind, '') + x.name + '=' * (x.default is not x.empty) for x in own)})"


def members(classes):
    """What these classes define, the first one winning. A function is unbound."""
    found = {}
    for own in reversed(classes):
        found |= {name: getattr(x, "__func__", x) for name, x in vars(own).items()}
    return {name: x for name, x in found.items() if name == "__init__" or not name.startswith("__")}


def stand_in(release):
    """(place, member): its signature, or "" if it is no function."""
    found = {(place, name): "" for place, record in records(release).items() for name in vars(record)}
    for module, contents in fake_vllm.modules(release).items():
        for name, x in contents.items():
            place, own = f"{module}:{name}", {}
            found[place, ""] = signature(x) if inspect.isfunction(x) else ""
            if isinstance(x, SimpleNamespace):
                own = vars(x)
            elif dataclasses.is_dataclass(x):
                own = dict.fromkeys(x.__dataclass_fields__)
            elif isinstance(x, enum.EnumType):
                own = {key: y for key, y in members([x]).items() if not key.startswith("_")} | dict(x.__members__)
            elif isinstance(x, type) and name != "MultipleOf":
                own = members(x.__mro__[:-1])
            found |= {(place, key): signature(y) if inspect.isfunction(y) else "" for key, y in own.items()}
    return found


@functools.cache
def subclasses():
    """For each of our classes: its name, the place of the real class that it extends, and what we define."""
    found = []
    with mock.patch.dict(sys.modules):
        fake_vllm.install()
        modules = fake_vllm.modules(RELEASES[0])
        places = {x: f"{at}:{name}" for at, own in modules.items() for name, x in own.items() if isinstance(x, type)}
        for module, names in _OUR_CLASSES.items():
            for name in names:
                classes = getattr(import_module(f"fused_mqa.integrations.vllm.{module}"), name).__mro__
                place = _STANDS_FOR.get(name) or next(places[x] for x in classes if x in places)
                found.append((name, place, members([x for x in classes if x.__module__.startswith("fused_mqa")])))
    return found


def questions():
    asked = {key for release in RELEASES for key in stand_in(release)}
    return asked | {(place, member) for _, place, own in subclasses() for member in (*own, ABSTRACT)}


@functools.cache
def _facts():
    return json.loads(FACTS.read_text())


def real(place, member, release):
    name = f"{place} {member}".strip()
    assert name in _facts(), f"{FACTS.name} does not know {name}: run vllm_wheels.py again"
    return _facts()[name][release]


@pytest.mark.parametrize("release", RELEASES)
def test_the_stand_in_has_only_the_releases_names_and_signatures(release):
    own = stand_in(release)
    assert own == {key: real(*key, release) for key in own}


@pytest.mark.parametrize("release", RELEASES)
def test_our_methods_take_what_the_release_gives_them(release):
    checked = 0
    for name, place, own in subclasses():
        assert set(real(place, ABSTRACT, release).split()) <= own.keys(), name
        for member, function in own.items():
            if inspect.isfunction(function) and (theirs := real(place, member, release)):
                given = [x for x in theirs[1:-1].split(", ") if x and not x.startswith("*")]
                parameters = [
                    x for x in inspect.signature(function).parameters.values() if x.name not in ("self", "cls")
                ]
                ours = inspect.Signature(parameters)
                required, everything = [x for x in given if not x.endswith("=")], [x.rstrip("=") for x in given]
                is_for_subclasses = name.endswith("Builder") and member == "__init__"  # what it has beyond those
                for names in (required, required if is_for_subclasses else everything):
                    ours.bind(**dict.fromkeys(names))
                    if not {member, f"{name}.{member}"} & _CALLED_BY_KEYWORD:
                        placed = ours.bind(*names).arguments
                        assert all(key == x for key, x in placed.items() if key != "args"), f"{name}.{member}"
                checked += 1
    assert checked > 50


def test_what_we_define_for_vllm_is_known_to_some_release():
    """Else it is a misspelt override, which nothing would call."""
    for name, place, own in subclasses():
        unknown = {member for member in own if all(real(place, member, release) is None for release in RELEASES)}
        assert {member for member in unknown if not member.startswith("_")} <= _OURS_ALONE, name
