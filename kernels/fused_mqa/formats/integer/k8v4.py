"""8-bit keys and 4-bit values. Softmax magnifies an error in a key, and averages one in a value."""

from fused_mqa.call.storage import CacheFormat
from fused_mqa.formats.integer import int4, int8

FORMAT = CacheFormat("k8v4", keys=int8.CODE, values=int4.CODE)
