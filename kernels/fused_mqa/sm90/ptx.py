"""All the inline PTX of the Hopper kernels."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

# Triton takes the hardware barriers from 0 up, one for each warp role. These are well above them.
_TURN_BARRIERS = 8
_VOTE_BARRIERS = 12


@gluon.constexpr_function
def _turn(verb: str, warpgroup: int) -> str:
    return f"bar.{verb} {_TURN_BARRIERS + warpgroup}, 256; // $0"


@gluon.constexpr_function
def _vote(warpgroup: int) -> str:
    # The second vote changes nothing, but shows ptxas that the warp does not diverge on the answer.
    votes = f"bar.red.or.pred p, {_VOTE_BARRIERS + warpgroup}, 128, flag; vote.sync.any.pred p, p, -1;"
    return f"{{ .reg .pred p; {votes} selp.b32 $0, 1, 0, p; }}"


@gluon.jit
def _statement(code: gl.constexpr) -> gl.tensor:
    return gl.inline_asm_elementwise(code, "=r", [], dtype=gl.int32, is_pure=False, pack=1)


@gluon.jit
def wait_turn(warpgroup: gl.constexpr) -> None:
    _statement(_turn("sync", warpgroup))


@gluon.jit
def give_turn(warpgroup: gl.constexpr) -> None:
    _statement(_turn("arrive", warpgroup))


@gluon.jit
def follow_previous_kernel() -> None:
    """Waits for it, and lets the next one start: see `pdl`."""
    code: gl.constexpr = "griddepcontrol.wait; griddepcontrol.launch_dependents; // $0"
    gl.inline_asm_elementwise(code, "=r,~{memory}", [], dtype=gl.int32, is_pure=False, pack=1)


@gluon.jit
def declare() -> None:
    """Names what the functions below use. It must come first in a kernel.

    `flag` carries a vote, since Gluon can only make a scalar of a tensor by a full reduction. `raw_barriers` are
    mbarriers that Gluon does not see, since it stops the warpgroup before and after each arrival on its own. They
    take a whole KiB, so that the buffers after them stay aligned for their swizzle.
    """
    _statement(".reg .pred flag; .shared .align 1024 .b64 raw_barriers[128]; // $0")


@gluon.jit
def declare_flag() -> None:
    """In place of `declare`, for a kernel without raw barriers."""
    _statement(".reg .pred flag; // $0")


@gluon.jit
def _on_raw(code: gl.constexpr, number: gl.tensor, argument: gl.tensor) -> None:
    prefix: gl.constexpr = "{ .reg .b32 at; .reg .pred p; mov.u32 at, raw_barriers; mad.lo.u32 at, $1, 8, at; "
    # Without the clobber, LLVM may sink a load from a slot to after the slot's release.
    constraints: gl.constexpr = "=r,r,r,~{memory}"
    operands = [gl.to_tensor(number), gl.to_tensor(argument).to(gl.int32)]
    gl.inline_asm_elementwise(prefix + code + " } // $0", constraints, operands, dtype=gl.int32, is_pure=False, pack=1)


@gluon.jit
def raw_init(number: gl.tensor, arrivals: gl.tensor) -> None:
    first_thread: gl.constexpr = ".reg .b32 thread; mov.u32 thread, %tid.x; setp.eq.u32 p, thread, 0; "
    _on_raw(first_thread + "@p mbarrier.init.shared::cta.b64 [at], $2;", number, arrivals)


@gluon.jit
def raw_arrive(number: gl.tensor, when: gl.tensor) -> None:
    """One arrival for each warp."""
    one_lane: gl.constexpr = "elect.sync _|p, -1; setp.ne.and.b32 p, $2, 0, p; "
    _on_raw(one_lane + "@p mbarrier.arrive.shared::cta.b64 _, [at];", number, when)


@gluon.jit
def raw_wait(number: gl.tensor, phase: gl.tensor) -> None:
    _on_raw("again: mbarrier.try_wait.parity.shared::cta.b64 p, [at], $2; @!p bra.uni again;", number, phase)


@gluon.jit
def any_set(flags: gl.tensor, warpgroup: gl.constexpr) -> gl.tensor:
    """Whether any of `flags`, two to a thread, is set anywhere in the warpgroup."""
    test: gl.constexpr = "{ .reg .b32 both; or.b32 both, $2, $3; setp.ne.b32 flag, both, 0; } // $0 $1"
    gl.inline_asm_elementwise(test, "=r,=r,r,r", [flags.to(gl.int32)], dtype=gl.int32, is_pure=False, pack=2)
    return _statement(_vote(warpgroup)) != 0


@gluon.jit
def any_above(x: gl.tensor, limit: gl.constexpr) -> gl.tensor:
    """Whether any of `x`, four or more to a thread, is above the limit anywhere in a lone warpgroup."""
    most: gl.constexpr = "max.f32 a, $4, $5; max.f32 b, $6, $7; max.f32 a, a, b; "
    test: gl.constexpr = "{ .reg .f32 a, b; " + most + "setp.gt.or.f32 flag, a, $8, flag; } // $0 $1 $2 $3 $9 $10 $11"
    _statement("setp.ne.b32 flag, 0, 0; // $0")
    operands = [x, gl.full_like(x, limit)]
    gl.inline_asm_elementwise(test, "=r,=r,=r,=r,r,r,r,r,r,r,r,r", operands, dtype=gl.int32, is_pure=False, pack=4)
    return _statement(_vote(0)) != 0


@gluon.jit
def uniform(x: gl.tensor) -> gl.tensor:
    """Tells ptxas that a value is the same across the warp, so that what follows from it stays in uniform registers."""
    return gl.inline_asm_elementwise(
        "redux.sync.max.s32 $0, $1, -1;", "=r,r", [x], dtype=gl.int32, is_pure=False, pack=1
    )


@gluon.jit
def take_ticket(counter: gl.tensor) -> gl.tensor:
    """Adds 1 to the counter without waiting. One lane gets the old value and the others -1, so pass it to `uniform`."""
    code: gl.constexpr = "{ .reg .pred p; elect.sync _|p, -1; mov.b32 $0, -1; @p atom.global.add.s32 $0, [$1], 1; }"
    return gl.inline_asm_elementwise(code, "=r,l,~{memory}", [counter], dtype=gl.int32, is_pure=False, pack=1)


@gluon.jit
def take_wide_ticket(counter: gl.tensor, amount: gl.tensor) -> gl.tensor:
    """The same in 64 bits, by any amount."""
    code: gl.constexpr = "{ .reg .pred p; elect.sync _|p, -1; mov.b64 $0, -1; @p atom.global.add.u64 $0, [$1], $2; }"
    return gl.inline_asm_elementwise(
        code, "=&l,l,l,~{memory}", [counter, amount], dtype=gl.int64, is_pure=False, pack=1
    )


@gluon.jit
def load_acquire(word: gl.tensor) -> gl.tensor:
    code: gl.constexpr = "ld.acquire.gpu.global.b64 $0, [$1];"
    return gl.inline_asm_elementwise(code, "=l,l,~{memory}", [word], dtype=gl.int64, is_pure=False, pack=1)


@gluon.jit
def prefetch(addresses: gl.tensor, mask: gl.tensor) -> None:
    """Their lines, into the L2."""
    code: gl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; } // $0"
    gl.inline_asm_elementwise(code, "=r,l,r", [addresses, mask.to(gl.int32)], dtype=gl.int32, is_pure=False, pack=1)


@gluon.jit
def narrow(x: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """`x.to(dtype)` here and now. A plain conversion moves to its use, and holds twice the registers until then."""
    code: gl.constexpr = "cvt.rn.f16x2.f32 $0, $2, $1;" if dtype.is_fp16() else "cvt.rn.bf16x2.f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(code, "=r,r,r", [x], dtype=dtype.value, is_pure=False, pack=2)


@gluon.constexpr_function
def widen_quad(is_fp16: bool) -> str:
    code = "{ .reg .b16 a, b; .reg .f32 x, y; mov.b32 {a, b}, $2; "
    code += "cvt.rn.f16x2.e4m3x2 $0, a; cvt.rn.f16x2.e4m3x2 $1, b; "
    for pair in () if is_fp16 else ("$0", "$1"):  # through float32, which is quicker than the direct conversion
        code += f"mov.b32 {{a, b}}, {pair}; cvt.f32.f16 x, a; cvt.f32.f16 y, b; cvt.rn.bf16x2.f32 {pair}, y, x; "
    return code + "}"


@gluon.jit
def widen_e4m3(x: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """To float16 or bfloat16. A NaN stays one."""
    code: gl.constexpr = widen_quad(dtype.is_fp16())
    codes = x.to(gl.int8, bitcast=True)
    return gl.inline_asm_elementwise(code, "=r,=r,r", [codes], dtype=dtype.value, is_pure=True, pack=4)


@gluon.jit
def fma_halves(x: gl.tensor, factor: gl.constexpr, addend: gl.constexpr) -> gl.tensor:
    """In float16, two at a time."""
    operands = [x, gl.full_like(x, factor), gl.full_like(x, addend)]
    code: gl.constexpr = "fma.rn.f16x2 $0, $1, $2, $3;"
    return gl.inline_asm_elementwise(code, "=r,r,r,r", operands, dtype=gl.float16, is_pure=True, pack=2)


@gluon.jit
def relu_halves(low: gl.tensor, high: gl.tensor) -> gl.tensor:
    """Two float32s, clamped at 0, as the float16 halves of an int32."""
    return gl.inline_asm_elementwise(
        "cvt.rn.relu.f16x2.f32 $0, $2, $1;", "=r,r,r", [low, high], dtype=gl.int32, is_pure=True, pack=1
    )


@gluon.jit
def max_halves(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("max.u16x2 $0, $1, $2;", "=r,r,r", [a, b], dtype=gl.int32, is_pure=True, pack=1)


@gluon.jit
def lower_halves(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    """`max(a - b, 0)` in each half."""
    code: gl.constexpr = "{ .reg .b32 most; max.u16x2 most, $1, $2; sub.u32 $0, most, $2; }"
    return gl.inline_asm_elementwise(code, "=r,r,r", [a, b], dtype=gl.int32, is_pure=True, pack=1)


@gluon.jit
def low_bytes(pairs: gl.tensor) -> gl.tensor:
    """From (a, a, b, b), the low byte of each half of a and of b."""
    return gl.inline_asm_elementwise(
        "prmt.b32 $0, $1, $3, 0x6420; // $2 $4", "=r,r,r,r,r", [pairs], dtype=gl.int8, is_pure=True, pack=4
    )


@gluon.jit
def add_quads(pointers: gl.tensor, x: gl.tensor) -> None:
    """Atomically adds each four registers of `x` to the four floats at the first of their pointers."""
    code: gl.constexpr = "red.relaxed.gpu.global.add.v4.f32 [$4], {$8, $9, $10, $11}; // $0 $1 $2 $3 $5 $6 $7"
    constraints: gl.constexpr = "=r,=r,=r,=r,l,l,l,l,r,r,r,r"
    operands = [pointers.to(gl.int64), x.to(gl.int32, bitcast=True)]
    gl.inline_asm_elementwise(code, constraints, operands, dtype=gl.int32, is_pure=False, pack=4)


@gluon.constexpr_function
def _narrow_quad(kind: str) -> str:
    pairs = f"cvt.rn.{kind}x2.f32 a, $9, $8; cvt.rn.{kind}x2.f32 b, $11, $10;"
    return f"{{ .reg .b32 a, b; {pairs} st.global.v2.b32 [$4], {{a, b}}; }} // $0 $1 $2 $3 $5 $6 $7"


@gluon.jit
def store_quads(pointers: gl.tensor, x: gl.tensor) -> None:
    """Stores them instead, in the pointers' 16 bits."""
    code: gl.constexpr = _narrow_quad("f16" if pointers.dtype.element_ty.is_fp16() else "bf16")
    constraints: gl.constexpr = "=r,=r,=r,=r,l,l,l,l,r,r,r,r"
    operands = [pointers.to(gl.int64), x.to(gl.int32, bitcast=True)]
    gl.inline_asm_elementwise(code, constraints, operands, dtype=gl.int32, is_pure=False, pack=4)


@gluon.constexpr_function
def _outbox(floats: int) -> str:
    return f".shared .align 1024 .f32 outbox[{floats}]; // $0"


@gluon.jit
def declare_outbox(floats: gl.constexpr) -> None:
    """Shared memory on its way to global sums. Gluon has no bulk addition, nor the address that one takes."""
    _statement(_outbox(floats))


@gluon.jit
def fill_outbox(offsets: gl.tensor, x: gl.tensor) -> None:
    """Stores each four registers of `x` at the first of their offsets."""
    place: gl.constexpr = "{ .reg .b32 at; mov.u32 at, outbox; add.u32 at, at, $4; "
    code: gl.constexpr = place + "st.shared.v4.b32 [at], {$8, $9, $10, $11}; } // $0 $1 $2 $3 $5 $6 $7"
    constraints: gl.constexpr = "=r,=r,=r,=r,r,r,r,r,r,r,r,r,~{memory}"
    operands = [offsets * 4, x.to(gl.int32, bitcast=True)]
    gl.inline_asm_elementwise(code, constraints, operands, dtype=gl.int32, is_pure=False, pack=4)


@gluon.jit
def send_outbox(sums: gl.tensor, first: gl.constexpr, floats: gl.constexpr, adds: gl.tensor) -> None:
    """Adds part of the outbox to `sums`, or else overwrites them, and waits until it has been read. For a lone warp."""
    route: gl.constexpr = ".async.bulk.global.shared::cta.bulk_group"
    code: gl.constexpr = (
        "{ .reg .pred p, q; .reg .b32 at; mov.u32 at, outbox; add.u32 at, at, $4; "
        + "elect.sync _|p, -1; setp.eq.and.b32 q, $3, 0, p; setp.ne.and.b32 p, $3, 0, p; "
        + "@p cp.reduce" + route + ".add.f32 [$1], [at], $2; @q cp" + route + " [$1], [at], $2; "
        + "cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0; } // $0"
    )  # fmt: skip
    operands = [sums, gl.to_tensor(4 * floats), gl.to_tensor(adds).to(gl.int32), gl.to_tensor(4 * first)]
    gl.inline_asm_elementwise(code, "=r,l,r,r,r,~{memory}", operands, dtype=gl.int32, is_pure=False, pack=1)


@gluon.jit
def await_word(word: gl.tensor, value: gl.tensor) -> None:
    """Waits until another thread block has `publish`ed that value. Later bulk copies then see what it sent."""
    spin: gl.constexpr = "again: ld.acquire.gpu.global.b32 seen, [$1]; setp.ne.b32 p, seen, $2; @p bra again; "
    code: gl.constexpr = "{ .reg .b32 seen; .reg .pred p; " + spin + "fence.proxy.async.global; } // $0"
    gl.inline_asm_elementwise(code, "=r,l,r,~{memory}", [word, value], dtype=gl.int32, is_pure=False, pack=1)


@gluon.jit
def publish(word: gl.tensor, value: gl.tensor) -> None:
    """Stores the value once all that this warp has sent is in global memory."""
    sent: gl.constexpr = "{ .reg .pred p; cp.async.bulk.wait_group 0; fence.proxy.async.global; "
    code: gl.constexpr = sent + "elect.sync _|p, -1; @p st.release.gpu.global.b32 [$1], $2; } // $0"
    gl.inline_asm_elementwise(code, "=r,l,r,~{memory}", [word, value], dtype=gl.int32, is_pure=False, pack=1)
