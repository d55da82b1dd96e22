"""Each format of bytes, from global memory into registers, and from there into bfloat16.

A strip is 64 columns of a block of keys. Each thread has two keys and 16 neighbouring columns of it, which share a
scale in every format. Widened columns come in pairs, as int32, and `HALF_GAIN` times too small.
"""

# mypy: disable-error-code="assignment, misc"

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fused_mqa.sparse.formats.codes import widen_e4m3, widen_e8m0
from fused_mqa.sparse.hopper.operands import HALF_GAIN, KEYS

STRIPS = gl.constexpr(8)
# A key's four threads are neighbours. Their stores then meet in no bank.
QUARTERS = gl.constexpr(gl.BlockedLayout([1, 1], [8, 4], [4, 1], [1, 0]))
ROWS = gl.constexpr(gl.SliceLayout(1, QUARTERS.value))

_E4M3 = gl.constexpr(
    "{ .reg .b32 a, b; prmt.b32 a, $2, 0, 0x9180; prmt.b32 b, $2, 0, 0xB3A2; shl.b32 a, a, 4; shl.b32 b, b, 4; "
    "and.b32 $0, a, 0x87F087F0; and.b32 $1, b, 0x87F087F0; }"
)


@gluon.jit
def _beside_words(x: gl.tensor, COUNT: gl.constexpr) -> gl.tensor:
    """Something of each thread's, in the layout of `[keys, 4, COUNT]`."""
    WORDS: gl.constexpr = gl.BlockedLayout([1, 1, COUNT], [8, 4, 1], [4, 1, 1], [2, 1, 0])
    return gl.convert_layout(x, gl.SliceLayout(2, WORDS), assert_trivial=True)[:, :, None]


@gluon.jit
def _words(rows: gl.tensor, first: gl.constexpr, COUNT: gl.constexpr) -> gl.tensor:
    """Pointers to so many words for each of a key's threads, from its byte `first` on."""
    quarters = gl.arange(0, 4, gl.SliceLayout(0, QUARTERS))[None, :]
    starts = _beside_words(rows.to(gl.pointer_type(gl.int32))[:, None] + first // 4 + COUNT * quarters, COUNT)
    return starts + gl.arange(0, COUNT, gl.SliceLayout(0, gl.SliceLayout(1, starts.type.layout)))[None, :][:, None, :]


@gluon.jit
def fetch(rows: gl.tensor, scale_rows: gl.tensor, exists: gl.tensor, FORMAT: gl.constexpr) -> tuple:
    """Each strip's codes with their scales. In 656 bytes, the RoPE columns follow as one more.

    The rows must all be readable. What is no key gets a scale of 0, and so values of 0: no code widens to NaN.
    """
    quarters, strips = gl.arange(0, 4, gl.SliceLayout(0, QUARTERS))[None, :], ()
    for strip in gl.static_range(STRIPS):
        if FORMAT == 288:
            scales = gl.load(rows[:, None] + 256 + 4 * strip + quarters, exists[:, None], other=0)
            strips += ((gl.load(_words(rows, 32 * strip, 2)), scales),)
        elif FORMAT == 584 and strip == STRIPS - 1:
            strips += ((gl.load(_words(rows, 448, 8), _beside_words(exists[:, None], 8), other=0), scales),)
        else:
            if FORMAT == 528:
                scales = gl.load(rows[:, None] + 512 + 2 * strip + quarters // 2, exists[:, None], other=0)
            elif FORMAT == 584:
                scales = gl.load(scale_rows + strip, exists, other=0)[:, None]
            elif strip % 2 == 0:
                scales = gl.load(rows.to(gl.pointer_type(gl.float32)) + 128 + strip // 2, exists, other=0)[:, None]
            strips += ((gl.load(_words(rows, 64 * strip, 4)), scales),)
    if FORMAT == 656:
        strips += ((gl.load(_words(rows, 528, 8), _beside_words(exists[:, None], 8), other=0), scales),)
    return strips


@gluon.jit
def has_nan(strips: gl.tuple) -> gl.tensor:
    """Whether a thread holds an e4m3 code of NaN. That is the only one whose sign changes when 1 is added."""
    flips = gl.zeros([KEYS, 4], gl.int32, QUARTERS)
    for i in gl.static_range(len(strips)):
        if strips[i][0].shape[2] == 4:
            own = gl.reduce_or((strips[i][0] + 0x01010101) ^ strips[i][0], 2)
            flips |= gl.convert_layout(own, QUARTERS, assert_trivial=True)
    return (flips & -0x7F7F7F80) != 0


@gluon.jit
def widen(strip: gl.tuple, is_nan: gl.tensor, FORMAT: gl.constexpr) -> gl.tensor:
    """`[keys, 32]`. A code's bits move into the places of a bfloat16's, and its scale then makes up for the bias."""
    codes, scales = strip
    if FORMAT == 288:
        factors = _twice(widen_e4m3(scales, True) * (64 * HALF_GAIN))
        even = gl.join(_times(_e2m1(codes), factors), _times(_e2m1(codes >> 16), factors))
        pairs = gl.join(even, gl.join(_times(_e2m1(codes >> 8), factors), _times(_e2m1(codes >> 24), factors)))
    elif codes.shape[2] == 8:  # in bfloat16
        pairs = _times(codes, _twice(gl.full([KEYS, 1], 1 / HALF_GAIN, gl.float32, QUARTERS)))
    else:
        if FORMAT != 656:  # a byte of 0 gives values that are too small for a bfloat16, and so 0
            scales = widen_e8m0(scales)
        if is_nan is not None:
            scales = gl.where(is_nan, float("nan"), scales)
        factors = _twice(scales * HALF_GAIN)
        low, high = gl.inline_asm_elementwise(_E4M3, "=r,=r,r", [codes], (gl.int32, gl.int32), is_pure=True, pack=1)
        pairs = gl.join(_times(low, factors), _times(high, factors))
    return pairs.reshape([KEYS, 32])


@gluon.jit
def _e2m1(words: gl.tensor) -> gl.tensor:
    """The two codes of each word's low byte, as 2**-126 times their values."""
    return (((words & 0xFF) * 0x1001 & 0x000F000F).to(gl.uint32) * 0x1040 & 0x81C081C0).to(gl.int32)


@gluon.jit
def _twice(x: gl.tensor) -> gl.tensor:
    """A float32 of each thread as a pair of bfloat16."""
    return gl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $1, $1;", "=r,f", [x], gl.int32, True, 1)


@gluon.jit
def _times(pairs: gl.tensor, factors: gl.tensor) -> gl.tensor:
    factors = _beside_words(factors, pairs.shape[2])
    return gl.inline_asm_elementwise("mul.rn.bf16x2 $0, $1, $2;", "=r,r,r", [pairs, factors], gl.int32, True, 1)
