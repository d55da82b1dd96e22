"""The attention calls that a model of transformers makes, seen from the operators of its eager attention.

Nothing here reads a config: heads, widths and masks all come from the tensors of one forward pass.
"""

import json
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from tests.fused_mqa.integrations.tiny_models import VOCABULARY, tiny_model

LENGTH = 23  # no other size of a tiny model, so that a matrix of LENGTH x LENGTH holds scores
_WEIGHTS = ((LENGTH, LENGTH), (LENGTH, LENGTH + 1))  # the second has a column for the sink
_MASKED = -5000  # some models mask with no more than -10,000
_OPS = torch.ops.aten


def load_config(fields):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(fields))
        return transformers.AutoConfig.from_pretrained(folder)


@torch.no_grad()
def attention_calls(fields):
    """A dict for each call, of `LayerShape`'s fields. `cache` has the heads and widths of what the layer stored."""
    model, watcher = tiny_model(load_config(fields), "eager"), _Watcher()
    update = transformers.Cache.update

    def store(cache, k, v, *others, **keywords):
        watcher.stored = [k.shape[1], k.shape[-1], v.shape[-1]]
        return update(cache, k, v, *others, **keywords)

    tokens = torch.randperm(VOCABULARY - 3, generator=torch.Generator().manual_seed(0))[None, :LENGTH] + 3
    with mock.patch.object(transformers.Cache, "update", store), sdpa_kernel(SDPBackend.MATH), watcher:
        model(input_ids=tokens)
    return watcher.calls


def counted(calls, cached):
    """As tuples in `LayerShape`'s order. Over a cache, a layer that stores one head and expands it is latent."""
    shapes = Counter()
    for call in calls:
        keys = {key: value for key, value in call.items() if key != "cache"} | {"latent": False}
        if cached and call["cache"] and call["cache"][0] == 1 < call["kv_heads"]:
            _, rank, rope = call["cache"]
            keys |= {"kv_heads": 1, "head_dim": rank + rope, "head_dim_v": rank, "latent": True}
        shapes[tuple(keys.values())] += 1
    return shapes


class _Watcher(TorchDispatchMode):
    """A call is a product that gives scores, a softmax of them, and a product of its result."""

    def __init__(self):
        super().__init__()
        self.calls, self.stored = [], None
        self._k = self._scores = self._tanh = self._logits = None
        self._sinks = False

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result, op = function(*arguments, **keywords or {}), function.overloadpacket
        if op in (_OPS.bmm, _OPS.baddbmm):
            left, right = arguments[-2:]
            if _is_square(result):
                self._k, self._scores, self._tanh, self._logits, self._sinks = right, left @ right, None, None, False
            elif _is_square(left) and self._logits is not None:
                self.calls.append(self._call(right))
                self._scores = self._logits = self.stored = None
        elif op is _OPS.tanh and _is_square(result):
            self._tanh = result.clone()
        elif op is _OPS.logsumexp and _is_square(arguments[0]):  # which a sink's logit is weighed against
            self._sinks = True
        elif op in (_OPS._softmax, _OPS._safe_softmax) and self._scores is not None and result.shape[-2:] in _WEIGHTS:
            self._logits = arguments[0][..., :LENGTH].reshape(-1, LENGTH, LENGTH).clone()
            self._sinks |= result.shape[-1] > LENGTH
        return result

    def _call(self, v):
        heads, width, _ = self._k.shape
        seen = self._logits - self._logits.amax(-1, keepdim=True) > _MASKED
        window, chunk = _mask(seen)
        factor = _factor(self._logits, self._scores if self._tanh is None else self._tanh.view(seen.shape), seen)
        return {
            "heads": heads,
            "kv_heads": len(self._k.flatten(1).unique(dim=0)),
            "head_dim": width,
            "window": window,
            "attention_chunk": chunk,
            "softcap": "a bias" if factor is None else 0.0 if self._tanh is None else round(factor, 2),
            "sinks": self._sinks,
            "head_dim_v": None if v.shape[-1] == width else v.shape[-1],
            "cache": self.stored,
        }


def _is_square(tensor):
    return tensor.shape[-2:] == (LENGTH, LENGTH)


def _mask(seen):
    """The window and the chunk that give it, causal or not."""
    query, key = torch.arange(LENGTH)[:, None], torch.arange(LENGTH)
    masks = [((None, 0), key >= 0)]
    masks += [((window, 0), (query - key).abs() <= window) for window in range(LENGTH)]
    masks += [((None, chunk), query // chunk == key // chunk) for chunk in range(1, LENGTH)]
    for keys, mask in masks:
        if (seen == mask).all() or (seen == mask & (key <= query)).all():
            return keys
    return "another mask", 0


def _factor(logits, scores, seen):
    """The one number by which the scores give the logits, up to a constant for each row. None if there is none."""

    def centred(rows):
        rows = rows.double().where(seen, 0)
        return (rows - rows.sum(-1, keepdim=True) / seen.sum(-1, keepdim=True)).where(seen, 0)

    logits, scores = centred(logits), centred(scores)
    factor = float((logits * scores).sum() / scores.square().sum().clamp(min=1e-300))
    return factor if (logits - factor * scores).norm() <= 1e-3 * logits.norm() else None
