"""What the decode kernels compile to, read without a GPU."""

import pytest
import torch

from fused_mqa import KernelConfig, UnsupportedError, fused_mqa_kernel
from fused_mqa.common import devices
from fused_mqa.kv_cache import KVCache
from tests.fused_mqa.decode.test_small_gpus import L4
from tests.offline import A100, as_gpu, in_compiler

pytestmark = pytest.mark.long


def cache_step(batch, options, path="hopper", limits=devices.H100):
    cache = KVCache(batch, 32768, 1, 128, dtype=torch.bfloat16, device="cpu", **options)
    q, table = torch.empty(batch, 1, 32, 128, dtype=torch.bfloat16), torch.empty(32768, 64)
    with as_gpu(path, limits):
        cache.attend(q, q[:, :, :1], q[:, :, :1], rotary_cos=table, rotary_sin=table, causal=True)


def first_tokens(head_dim, options):
    cache = KVCache(2, 512, 2, head_dim, dtype=torch.bfloat16, device="cpu", **options)
    k = torch.empty(2, 300, 2, head_dim, dtype=torch.bfloat16)
    with as_gpu():
        cache.append(k, k, counts=[300, 1])


def with_centres(head_dim, tokens, path="hopper", limits=devices.H100):
    cache = KVCache(2, 512, 2, head_dim, dtype=torch.float16, device="cpu", format="int8", page_size=16)
    q, table = torch.empty(2, tokens, 4, head_dim, dtype=torch.float16), torch.empty(512, 32)
    rope = {"rotary_cos": table, "rotary_sin": table, "rotary_interleaved": False}
    with as_gpu(path, limits):
        cache.attend(q, q[:, :, :2], q[:, :, :2], sequences=[1, 0], return_softmax_lse=True, **rope)


def reading_codes():
    cache = KVCache(4, 4096, 1, 128, dtype=torch.float16, device="cpu", format="k8v4")
    with as_gpu():
        cache.attend(torch.empty(4, 1, 32, 128, dtype=torch.float16))


def chunk_of_codes():
    cache = KVCache(1, 4096, 1, 128, dtype=torch.bfloat16, device="cpu", format="k8v4", page_size=16)
    q = torch.empty(1, 256, 8, 128, dtype=torch.bfloat16)
    with as_gpu():
        cache.attend(q, q[:, :, :1], q[:, :, :1], causal=True)


def with_descales(batch, names):
    q = torch.empty(batch, 1, 32, 128, dtype=torch.bfloat16)
    cache, new = torch.empty(batch, 8192, 1, 128, dtype=torch.float8_e4m3fn), q[:, :, :1]
    with as_gpu("hopper"):
        descales = {f"{name}_descale": torch.ones(batch, 1) for name in names}
        fused_mqa_kernel(q, cache, cache, new, new, cache_seqlens=5, **descales)


def with_tiles(*tiles):
    q, cache = torch.empty(4, 4, 32, 128, dtype=torch.bfloat16), torch.empty(4, 8192, 1, 128, dtype=torch.bfloat16)
    with as_gpu("hopper"):
        fused_mqa_kernel(q, cache, cache, num_splits=2, config=KernelConfig(*tiles))


def growing_lengths():
    q, cache = torch.empty(1, 1, 32, 128, dtype=torch.bfloat16), torch.empty(1, 32768, 1, 128, dtype=torch.bfloat16)
    with as_gpu("hopper"):
        for length in (1, 16, 1001):
            fused_mqa_kernel(q, cache, cache, cache_seqlens=length)


@pytest.mark.parametrize(
    ("batch", "options"),
    [(1, {}), (4, {"page_size": 16}), (4, {"page_size": 256}), (4, {"fp8": True})],
    ids=["one", "paged", "long pages", "fp8"],
)
def test_the_hopper_loop_streams_the_cache(batch, options):
    append, attend, combine, advance = in_compiler(cache_step, batch, options)
    (loop,) = attend.inner_loops()
    copies = [line for line in loop if "LDGSTS" in line]
    # The only narrow loads are a tile's scales and its pages.
    assert len(copies) >= 8
    assert sum(".128" not in line for line in copies) == options.get("fp8", 0)
    assert sum("LDG." in line for line in loop) == {None: 0, 16: 4, 256: 1}[options.get("page_size")]  # for 64 keys
    assert not any("LDS.U8" in line or "LDS.U16" in line for line in loop)
    for kernel in (append, attend, combine, advance):
        assert kernel.spill_bytes == 0
        assert kernel.shared_bytes <= devices.H100.shared_bytes
        assert any("ACQBULK" in line for _, line in kernel.sass), "started early, it must await its predecessor"


@pytest.mark.parametrize(
    ("batch", "options"), [(1, {"format": "int8"}), (64, {"format": "int4", "page_size": 16})], ids=["int8", "int4"]
)
@pytest.mark.parametrize("path", ["hopper", "portable"])
def test_codes_reach_the_tensor_cores_once_and_unconverted(batch, options, path):
    append, attend, *_ = in_compiler(cache_step, batch, options, path)
    (loop,), is_paged = attend.inner_loops(), "page_size" in options
    if path == "hopper":  # 64 keys are 8 products of 64 x 16 codes, and so are their values
        assert sum("HGMMA" in line for line in loop) == (16 if batch == 1 else 32) and not attend.serialised
    else:  # a warp has 16 rows x 32 keys or 16 x 64, and a few products more for the weights' sums
        assert sum("HMMA" in line for line in loop) <= (72 if batch == 1 else 132)
    assert not any("I2F" in line or "LDS.U8" in line or "LDS.U16" in line for line in loop)
    assert sum("LDGSTS" in line and ".128" not in line for line in loop) == 1 + (is_paged and path == "hopper")
    assert any("LDG." in line for line in loop) == (is_paged and path == "portable")
    assert attend.spills_in_a_loop == append.spill_bytes == 0


@pytest.mark.parametrize(("head_dim", "options"), [(256, {"format": "int8"}), (72, {"fp8": True, "incoherent": False})])
def test_a_long_append_chooses_its_centres_in_one_launch(head_dim, options):
    kernels = in_compiler(first_tokens, head_dim, options)
    assert [kernel.name for kernel in kernels] == ["centre_kernel", "append_kernel", "advance_kernel"]
    assert kernels[0].spill_bytes == 0


@pytest.mark.parametrize(("tokens", "reader"), [(1, "attend_to_codes_kernel"), (256, "gather_kernel")])
def test_the_centres_are_read_for_an_lse(tokens, reader):
    kernels = {kernel.name: kernel for kernel in in_compiler(with_centres, 128, tokens)}
    assert ("centre_kernel" in kernels) == (tokens > 1)
    assert kernels[reader].spill_bytes == kernels["append_kernel"].spill_bytes == 0


def test_the_widest_centres_are_chosen_within_99_kib():
    kernels = in_compiler(with_centres, 256, 1, "portable", L4, capability=89)
    assert kernels[0].name == "append_kernel" and all(kernel.shared_bytes <= L4.shared_bytes for kernel in kernels)


def test_without_rope_the_hopper_kernel_rotates_q_itself():
    assert [kernel.name for kernel in in_compiler(reading_codes)] == ["attend_to_codes_kernel", "combine_kernel"]


def test_a_chunk_over_codes_goes_to_the_prefill_kernel():
    kernels = {kernel.name: kernel for kernel in in_compiler(chunk_of_codes)}
    assert "prefill_kernel" in kernels and "attend_kernel" not in kernels
    assert kernels["gather_kernel"].spill_bytes == 0


@pytest.mark.parametrize(("batch", "names"), [(1, "kv"), (32, "v")])
def test_some_descales_without_the_others_compile(batch, names):
    assert [kernel.spill_bytes for kernel in in_compiler(with_descales, batch, names)] == [0, 0, 0]


@pytest.mark.parametrize(("block_q", "block_k", "prefetch"), [(32, 128, 3), (128, 128, 2), (64, 64, 5)])
def test_the_deepest_prefetch_that_is_accepted_fits_shared_memory(block_q, block_k, prefetch):
    attend, _ = in_compiler(with_tiles, block_q, block_k, prefetch)
    assert attend.shared_bytes <= devices.H100.shared_bytes
    with pytest.raises(UnsupportedError, match="shared memory"):
        with_tiles(block_q, block_k, prefetch + 1)


def test_the_portable_kernels_fit_an_a100():
    kernels = in_compiler(cache_step, 4, {}, "portable", A100, capability=80)
    assert len(kernels) == 4
    assert all(kernel.shared_bytes <= A100.shared_bytes for kernel in kernels)


def wide_chunk(format, limits):
    cache = KVCache(1, 4096, 4, 256, dtype=torch.bfloat16, device="cpu", format=format, page_size=16)
    with as_gpu("portable", limits):
        cache.attend(torch.empty(1, 100, 8, 256, dtype=torch.bfloat16), causal=True)


@pytest.mark.parametrize(("capability", "format"), [(86, None), (89, None), (89, "fp8"), (120, None), (120, "fp8")])
def test_wide_heads_fit_99_kib(capability, format):
    kernels = in_compiler(wide_chunk, format, L4._replace(capability=divmod(capability, 10)), capability=capability)
    assert kernels[0].shared_bytes > 0 and all(kernel.shared_bytes <= L4.shared_bytes for kernel in kernels)


def test_no_length_compiles_a_kernel_of_its_own():
    kernels = in_compiler(growing_lengths)
    assert len({tuple(kernel.sass) for kernel in kernels}) == 2
