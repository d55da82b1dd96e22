"""Seeded sequences of operations on a `KVCache`, against a model that keeps each sequence's tokens in a tensor."""

import random

import pytest
import torch

from fused_mqa import KVCache, reference

BATCH, MAX_LEN, DIM, STEPS = 3, 40, 64, 40
# How far a sequence's keys, less their offset, and its values may be from what was appended.
ERRORS = {None: 0, "int8": 0.015, "fp8": 0.05, "int4": 0.2}


class Run:
    """A request is a sequence's life from its first token on. Its keys have an offset in channels of its own."""

    def __init__(self, seed, format, page_size, pages, device):
        self.random, self.generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self.cache = KVCache(
            BATCH, MAX_LEN, 1, DIM, dtype=torch.half, device=device, format=format, page_size=page_size, pages=pages
        )
        self.format, self.page_size, self.pages, self.device = format, page_size, pages, device
        self.tokens = [torch.empty(2, 0, 1, DIM, dtype=torch.half, device=device) for _ in range(BATCH)]
        self.offsets = [None] * BATCH

    @property
    def lengths(self):
        return [x.shape[1] for x in self.tokens]

    def draw(self, *shape):
        return torch.randn(shape, generator=self.generator).half().to(self.device)

    def given(self, numbers):
        return torch.tensor(numbers, dtype=torch.int32, device=self.device) if self.random.random() < 0.5 else numbers

    def begin_requests(self, rows):
        for b in rows:
            if self.lengths[b] == 0:
                channel, self.offsets[b] = self.random.randrange(0, DIM, 4), torch.zeros(DIM, device=self.device)
                self.offsets[b][channel : channel + 4] = 100

    def append(self):
        rows = self.random.sample(range(BATCH), self.random.randint(1, BATCH))
        tokens = self.random.choice([1, 3, 18])
        counts = [self.random.choice([0, tokens, tokens, (tokens + 1) // 2]) for _ in rows]
        self.begin_requests(rows)
        new, q = self.draw(2, len(rows), tokens, 1, DIM), self.draw(len(rows), tokens, 2, DIM)
        new[0] += torch.stack([self.offsets[b] for b in rows])[:, None, None]
        keywords, out = {"sequences": self.given(rows), "counts": self.given(counts)}, None
        wanted = self.lengths
        for b, count in zip(rows, counts, strict=True):
            wanted[b] += count
        try:
            if self.random.random() < 0.3:
                out = self.cache.attend(q / 8, *new, causal=True, **keywords)
            else:
                self.cache.append(*new, **keywords)
        except ValueError as error:
            most_pages = sum(-(-count // self.page_size) + 1 for count in counts)
            assert max(wanted) > MAX_LEN or ("pages" in str(error) and self.cache.free_pages < most_pages)
            return
        for position, (b, count) in enumerate(zip(rows, counts, strict=True)):
            self.tokens[b] = torch.cat([self.tokens[b], new[:, position, :count]], 1)
            if out is not None and count:
                k, v = (x[None].double() for x in self.cache.read(b))
                expected = reference.attention((q / 8)[None, position, :count].double(), k, v, causal=True)
                assert (out[position, :count] - expected[0]).norm() <= 0.02 * expected.norm()

    def truncate(self):
        if self.random.random() < 0.3:
            kept = [self.random.choice([0, 7])] * BATCH
            self.cache.truncate(kept[0] if self.random.random() < 0.5 else self.given(kept))
        else:
            kept = [self.random.choice([0, MAX_LEN, self.random.randint(0, length)]) for length in self.lengths]
            self.cache.truncate(self.given(kept))
        self.tokens = [x[:, :length] for x, length in zip(self.tokens, kept, strict=True)]

    def reserve(self):
        wanted, free = [self.random.randint(0, 24) for _ in range(BATCH)], self.cache.free_pages
        try:
            self.cache.reserve(wanted)
        except ValueError:
            assert self.cache.free_pages == free

    def share(self):
        """A sequence takes over the pages of a longer one, and with them its request."""
        target, source = sorted(self.random.sample(range(BATCH), 2), key=self.lengths.__getitem__)
        if length := self.lengths[target]:
            columns = -(-length // self.page_size)
            self.cache.page_table[target, :columns] = self.cache.page_table[source, :columns]
            self.tokens[target], self.offsets[target] = self.tokens[source][:, :length], self.offsets[source]

    def check(self):
        assert self.cache.lengths.tolist() == self.lengths and not self.cache.overflowed.any()
        for b, (k, v) in enumerate(self.tokens):
            if len(k):
                keys, values = self.cache.read(b)
                bound = ERRORS[self.format] * (1.5 if len(k) == 1 else 1)  # a lone row's error varies most
                assert (keys - k).norm() <= bound * (k - self.offsets[b]).norm()
                assert (values - v).norm() <= bound * v.float().norm()


def play(run):
    operations = [run.append] * 4 + [run.truncate] * 2 + [run.reserve, run.share, run.share] * bool(run.pages)
    for _ in range(STEPS):
        run.random.choice(operations)()
        run.check()
    run.cache.truncate(0)
    assert run.cache.free_pages == run.pages


@pytest.mark.parametrize(("page_size", "pages"), [(4, None), (4, 18), (16, 7)])
@pytest.mark.parametrize("format", ERRORS)
def test_every_sequence_holds_what_it_was_given(format, page_size, pages, without_triton):
    for seed in range(8):
        play(Run(seed, format, page_size, pages, "cpu"))


@pytest.mark.parametrize(("page_size", "pages"), [(4, 18), (16, 7)])
def test_the_same_in_the_kernels(page_size, pages, device):
    play(Run(0, "int8", page_size, pages, device))
