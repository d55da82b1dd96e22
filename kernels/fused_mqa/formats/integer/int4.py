"""16 levels. So few serve best if they leave a row's largest values out, and clip them."""

from fused_mqa.call.storage import CacheFormat, Code

_LOW, _HIGH = "0x000F000F", "0x00F000F0"
_IN_PLACE, _SHIFTED = "and.b32 $0, $1, %s;", "{ .reg .b32 t; shr.u32 t, $1, 8; and.b32 $0, t, %s; }"

CODE = Code(
    bits=4,
    # A byte's high code stays where it is, which saves a shift and makes it 16 times as large.
    unpack=(_IN_PLACE % _LOW, _IN_PLACE % _HIGH, _SHIFTED % _LOW, _SHIFTED % _HIGH),
    gains=(1.0, 16.0, 1.0, 16.0),
    # The best scale for a normal distribution, which a rotated row is close to.
    greatest_scale=0.335,
)
FORMAT = CacheFormat("int4", keys=CODE, values=CODE)
