"""256 levels that span a row. Once rotated, a row has no outliers, and equal steps then beat e4m3's."""

from fused_mqa.call.storage import CacheFormat, Code

CODE = Code(
    bits=8,
    unpack=("and.b32 $0, $1, 0x00FF00FF;", "prmt.b32 $0, $1, 0, 0x4341;"),
    gains=(1.0, 1.0),
)
FORMAT = CacheFormat("int8", keys=CODE, values=CODE)
