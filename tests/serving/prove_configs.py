"""The config reader against every causal language model of the installed transformers, or those named.

Each type's tiny config is saved in many forms: as it is, with a key left out or changed, and with keys of other types.
The reader must refuse a form, or give the attention calls that the model built from it makes. Exits 1 on a fault.
"""

import argparse
import json
import re
import sys
import warnings
from collections import Counter

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from fabench.serving.configs import layer_shapes
from fabench.serving.configs.families import PROVED
from tests.fused_mqa.integrations.tiny_models import tiny_config
from tests.serving.attention_calls import LENGTH, attention_calls, counted, load_config

RIGHT, REFUSED, UNBUILT, WRONG = "right", "refused", "cannot be built", "wrong"
_VARIED = re.compile(
    r"head|layer|window|att(n|ention)|kv|qk|sink|alibi|softcap|query|cycles|pattern|index|_rel|block_t"
)
_NOT_VARIED = re.compile(r"drop|norm|eps|_bias$|output_att|mamba|linear_|mlp_|moe_|mtp_|nextn|final_logit|rope_theta")
_SIZES = re.compile(
    r"model_type|(num_hidden_|n_|num_)layers?|(num_attention_|n_|num_)heads?|hidden_size|n_embd|d_model"
)
_DEEP = 11  # layers: enough for any pattern to show, and a multiple of none
# Keys that only some types have, or had in older files.
_FOREIGN = [
    {"head_dim": 24},
    {"num_key_value_heads": 1},
    {"v_head_dim": 24},
    {"sliding_window": 9},
    {"sliding_window": 9, "use_sliding_window": True},
    {"sliding_window": 9, "use_sliding_window": False},
    {"sliding_window": 9, "layer_types": ["sliding_attention"] * 3 + ["full_attention"]},
    {"attention_chunk_size": 9, "layer_types": ["chunked_attention"] * 3 + ["full_attention"]},
    {"attn_logit_softcapping": 2.0},
]
# The same, for files that do not list their layers.
_PATTERNS = [
    {},
    {"sliding_window": 9, "use_sliding_window": True, "max_window_layers": 3},
    {"sliding_window": 9, "sliding_window_pattern": 3},
    {"full_attention_interval": 3},
]
# What only the original files of a type have.
_ORIGINAL = {
    "big_bird": [{"attention_type": "original_full"}],
    "falcon": [{"new_decoder_architecture": True, "num_kv_heads": 2}],
    "gemma4_text": [
        {"per_layer_config": ..., "global_head_dim": 32, "num_global_key_value_heads": 1, "attention_k_eq_v": shared}
        for shared in (True, False)
    ],
    "kimi_linear": [
        {"layer_types": ..., "linear_attn_config": {"full_attn_layers": [4], "kda_layers": [1, 2, 3]}},
    ],
    "laguna": [{"num_attention_heads_per_layer": [4, 8, 8, 2]}],
    "lfm2": [{"layer_types": ..., "full_attn_idxs": [2]}],
    "llama4_text": [{"layer_types": ..., "no_rope_layers": [0, 1, 0, 0]}],
    "mimo_v2_flash": [{"layer_types": ..., "hybrid_layer_pattern": [0, 1, 1, 1], "sliding_window_size": 9}],
    "nemotron_h": [{"layers_block_type": ..., "hybrid_override_pattern": "M*-*E*M"}],
    "zaya": [{"layer_types": ["hybrid_sliding"] * 3 + ["hybrid"], "sliding_window": 9}],
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    names = parser.parse_args().models
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    types, forms, proved = Counter(), Counter(), set()
    for name in names:
        try:
            fields = saved(tiny_config(name))
            attention_calls(fields)
        except Exception:
            types[UNBUILT] += 1
            print(f"{name} {UNBUILT} tiny", flush=True)
            continue
        outcomes = {form: judge(changed) for form, changed in forms_of(fields)}
        forms.update(outcome for outcome, _ in outcomes.values())
        outcome, detail = outcomes["as it is"]
        types[outcome] += 1
        if (RIGHT, "") in outcomes.values():
            proved.add(_text(fields)["model_type"])
        if outcome == REFUSED:
            print(f"{name} is refused: {detail}", flush=True)
        for form, (outcome, detail) in outcomes.items():
            if outcome == WRONG:
                print(f"FAULT in {name}, {form}: {detail}", flush=True)
    unproved = sorted(PROVED.keys() - proved) if len(names) == len(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES) else []
    for name in unproved:
        print(f"FAULT in {name}: the reader counts it as proved, but no model of it was read right")
    print(f"\nWith transformers {transformers.__version__}\nmodel types: {dict(types)}\nconfigs: {dict(forms)}")
    return int(bool(forms[WRONG] or unproved or not forms))


def saved(config):
    """As its config.json reads, in which infinity is an object."""
    return json.loads(
        config.to_json_string(), object_hook=lambda keys: float(keys["__float__"]) if "__float__" in keys else keys
    )


def judge(fields):
    """The outcome, and the refusal or the difference."""
    try:
        read = [layer_shapes(fields, cached) for cached in (False, True)]
    except ValueError as error:
        return REFUSED, str(error)
    try:
        completed = saved(load_config(fields))
    except Exception:
        return UNBUILT, ""
    # A default, such as a window of 4,096, can be too large for a tiny model to show. Transformers writes it out.
    try:
        if (whole := layer_shapes(completed)) != read[0]:
            return WRONG, f"read as {_spelt(read[0])}, but with transformers' defaults as {_spelt(whole)}"
    except ValueError as error:
        return WRONG, f"read as {_spelt(read[0])}, but with transformers' defaults refused: {error}"
    try:
        calls = attention_calls(fields)
    except Exception:
        return UNBUILT, ""
    for cached, shapes in enumerate(read):
        if _visible(shapes) != (made := counted(calls, cached)):
            return WRONG, f"read as {_spelt(shapes)}, but the model calls {_spelt(made)}"
    return RIGHT, ""


def forms_of(fields):
    """Pairs of a description and a config. In a change, `...` leaves the key out."""
    text = _text(fields)
    changes = [{}, *_FOREIGN, *_ORIGINAL.get(text["model_type"], ())]
    for key, value in text.items():
        if _VARIED.search(key) and not _NOT_VARIED.search(key):
            changes += [{key: other} for other in (..., *_other_values(value))]
    changes += [{"hidden_size": ...}, *([] if text is fields else [{"model_type": ...}])]
    lists = {key: ... for key, value in text.items() if _lists_layers(key, value)}
    deep = {key: _DEEP for key in ("num_hidden_layers", "n_layer", "n_layers", "num_layers") if key in text}
    changes += [lists | deep | pattern for pattern in _PATTERNS]
    changes.append({key: ... for key in text if not _SIZES.fullmatch(key) and _VARIED.search(key)})
    for change in changes:
        changed = {key: value for key, value in (text | change).items() if value is not ...}
        form = ", ".join(f"no {key}" if value is ... else f"{key}={value}" for key, value in change.items())
        yield form or "as it is", changed if text is fields else fields | {"text_config": changed}


def _other_values(value):
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int | float):
        return [2 * value or 2, None]
    if isinstance(value, list):
        return [value[-1:] + value[-1:] + value[2:]]
    return [2] if value is None else []


def _lists_layers(key, value):
    return key == "per_layer_config" or (isinstance(value, list) and len(value) == 4)


def _text(fields):
    return fields.get("text_config") or fields


def _visible(shapes):
    """A window or a chunk that holds the whole text looks like none."""
    seen = Counter()
    for shape, count in shapes.items():
        window = shape.window if shape.window is not None and shape.window < LENGTH - 1 else None
        seen[
            shape._replace(window=window, attention_chunk=shape.attention_chunk * (shape.attention_chunk < LENGTH))
        ] += count
    return seen


def _spelt(shapes):
    return " + ".join(f"{count} x {tuple(shape)}" for shape, count in shapes.items()) or "nothing"


if __name__ == "__main__":
    sys.exit(main())
