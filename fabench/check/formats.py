"""What a cache of integer codes holds, against what it was given.

A bound on the output that left room for 4 bits would let a wrong mask pass too. So `fabench check` holds such a kernel
to attention over its own cache as tightly as any 16-bit one, and holds that cache to this.
"""

import torch

from fabench.catalogue.precisions import PRECISIONS
from fabench.check.outputs import Sequences, row_norms
from fabench.inputs.layout import Inputs

# By a code's bits. A normal row is off by 0.0065 or by 0.11.
_ROW_ERRORS = {8: 0.02, 4: 0.3}


def storage_fault(inputs: Inputs, held: Sequences, format_name: str) -> str | None:
    """A key's error is relative to the sequence's usual key if it is smaller, since the keys' centre is taken off."""
    for index, lengths in enumerate(inputs.lengths):
        stored = held(index)
        assert stored is not None
        code_bits = PRECISIONS[format_name].code_bits
        pairs = zip(("key", "value"), inputs.sequence(index)[1:], stored[1:], code_bits, strict=True)
        for name, given, x, bits in pairs if lengths.kv else ():
            if x.shape != given.shape:
                return f"the cache holds {x.shape[1]} tokens of sequence {index}, not {lengths.kv}"
            sizes = row_norms(given[0])
            sizes = sizes.maximum(sizes.square().mean(0).sqrt()) if name == "key" else sizes
            errors = (row_norms(x[0] - given[0]) / sizes.masked_fill(sizes == 0, 1)).nan_to_num(torch.inf)
            if (error := float(errors.max())) > (bound := _ROW_ERRORS[bits]):
                token, head = divmod(int(errors.argmax()), errors.shape[1])
                place = f"sequence {index}, token {token}, head {head}"
                return f"the cached {name} at {place} is off by {error:.3g}, where the bound is {bound:g}"
    return None
