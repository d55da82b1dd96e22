"""Seeded sequences of operations on a `KVCache`, against a model that keeps each sequence's tokens in a tensor."""

import random

import pytest
import torch

from fused_mqa import KVCache, reference

BATCH, MAX_LEN, PAGE, PAGES, DIM, STEPS = 3, 40, 4, 18, 64, 40
# How far a sequence's keys, less their offset, and its values may be from what was appended.
ERRORS = {None: 0, "int8": 0.015, "fp8": 0.05, "int4": 0.2}
ONE_CENTRE = pytest.mark.xfail(reason="all sequences of a cache have one centre", strict=True, raises=AssertionError)


class Run:
    """A request is a sequence's life from its first token on. Its keys have an offset of 100 in four channels."""

    def __init__(self, seed, format, pages, offsets_differ, device):
        self.random, self.generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self.cache = KVCache(
            BATCH, MAX_LEN, 1, DIM, dtype=torch.half, device=device, format=format, page_size=PAGE, pages=pages
        )
        self.format, self.pages, self.offsets_differ, self.device = format, pages, offsets_differ, device
        self.tokens = [torch.empty(2, 0, 1, DIM, dtype=torch.half, device=device) for _ in range(BATCH)]
        self.offsets = [None] * BATCH
        self.channel = 0

    @property
    def lengths(self):
        return [x.shape[1] for x in self.tokens]

    def draw(self, *shape):
        return torch.randn(shape, generator=self.generator).half().to(self.device)

    def given(self, numbers):
        return torch.tensor(numbers, dtype=torch.int32, device=self.device) if self.random.random() < 0.5 else numbers

    def begin_requests(self, rows):
        """Requests that are in the cache together have the same offset, unless `offsets_differ`."""
        is_empty = not any(self.lengths)
        for position, b in enumerate(rows):
            if self.lengths[b] == 0:
                if self.offsets_differ or (is_empty and position == 0):
                    self.channel = self.random.randrange(0, DIM, 4)
                self.offsets[b] = torch.zeros(DIM, device=self.device)
                self.offsets[b][self.channel : self.channel + 4] = 100

    def append(self):
        rows = self.random.sample(range(BATCH), self.random.randint(1, BATCH))
        tokens = self.random.choice([1, 3, 18]) if any(self.lengths) else 18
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
            most_pages = sum(-(-count // PAGE) + 1 for count in counts)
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
            columns = -(-length // PAGE)
            self.cache.page_table[target, :columns] = self.cache.page_table[source, :columns]
            self.tokens[target], self.offsets[target] = self.tokens[source][:, :length], self.offsets[source]

    def check(self):
        assert self.cache.lengths.tolist() == self.lengths and not self.cache.overflowed.any()
        for b, (k, v) in enumerate(self.tokens):
            if len(k):
                keys, values = self.cache.read(b)
                assert (keys - k).norm() <= ERRORS[self.format] * (k - self.offsets[b]).norm()
                assert (values - v).norm() <= ERRORS[self.format] * v.float().norm()


def play(run):
    operations = [run.append] * 4 + [run.truncate] * 2 + [run.reserve, run.share, run.share] * bool(run.pages)
    for _ in range(STEPS):
        run.random.choice(operations)()
        run.check()
    run.cache.truncate(0)
    assert run.cache.free_pages == run.pages


@pytest.mark.parametrize("pages", [None, PAGES])
@pytest.mark.parametrize("format", ERRORS)
def test_every_sequence_holds_what_it_was_given(format, pages, without_triton):
    for seed in range(8):
        play(Run(seed, format, pages, format is None, "cpu"))


def test_the_same_in_the_kernels(device):
    play(Run(0, "int8", PAGES, False, device))


@ONE_CENTRE
@pytest.mark.parametrize("format", ["int8", "fp8", "int4"])
def test_requests_of_very_different_keys(format, without_triton):
    for seed in range(2):
        play(Run(seed, format, PAGES, True, "cpu"))
