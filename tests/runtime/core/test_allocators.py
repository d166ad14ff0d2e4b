import mmap

import numpy as np
import pytest
from oracle import normal
from serving_models import PATIENCE, X, assert_branches, branching
from small_models import parse

import graphkiln as gk


class Pages:
    """Gives dirty mappings, and closes each that comes back, which fails if anything still refers to it."""

    def __init__(self):
        self.live, self.given, self.fail_at = [], 0, None

    def allocate(self, size, alignment):
        self.given += 1
        if self.given == self.fail_at:
            raise LookupError("no pages left")
        self.live.append(block := mmap.mmap(-1, size))
        block.write(b"\xff" * size)
        return block

    def free(self, block):
        block.close()
        self.live.remove(block)


def test_everything_goes_back_by_close():
    with gk.Executor(branching(), allocator=(pages := Pages())) as executor:
        for size in (8, 64, 16):
            assert_branches(executor.run([x := normal(size, size)]), x)
        before = pages.given
        executor.run([x])
        assert pages.given == before + 3 and len(pages.live) == 1
    assert not pages.live


@pytest.mark.parametrize("keep", [lambda y: y[1:].T, memoryview, np.from_dlpack], ids=["view", "buffer", "dlpack"])
def test_a_block_stays_out_while_a_view_of_it_lives(keep):
    with gk.Executor(branching(), allocator=(pages := Pages())) as executor:
        view = keep(executor.run([X])["y1"])
    assert len(pages.live) == 1
    np.testing.assert_array_equal(view, keep(branching().run([X])["y1"]))
    del view
    assert not pages.live


def test_a_block_stays_out_while_a_queued_run_needs_it():
    pages, gate = Pages(), gk.Event()
    with gk.Executor(branching(), allocator=pages) as first:
        x, out, _ = first.run([X]).values()
    second, expected = gk.Executor(branching()), x.copy()
    second.stream.wait(gate)
    future = second.submit([x], out={"y0": out})
    del x, out, _
    assert len(pages.live) == 2
    gate.set()
    assert_branches(future.result(PATIENCE), expected)
    second.stream.synchronize()
    assert len(pages.live) == 1
    del future
    assert not pages.live


@pytest.mark.parametrize("fail_at", [1, 2, 4])
def test_an_allocator_that_raises_leaves_the_executor_usable(fail_at):
    with gk.Executor(branching(), allocator=(pages := Pages())) as executor:
        pages.fail_at = fail_at
        with pytest.raises(LookupError, match="no pages left"):
            executor.run([X])
        assert_branches(executor.run([X]))
    assert not pages.live


def test_an_allocator_may_raise_in_the_middle_of_a_run():
    model = gk.compile(parse("found (float[n] x) => (int64[1, m] y) { a = NonZero(x) y = Add(a, a) }"))
    with gk.Executor(model, allocator=(pages := Pages())) as executor:
        for _ in range(3):
            pages.fail_at = pages.given + 1
            with pytest.raises(LookupError):
                executor.run([[0, 1, 1]])
            assert executor.run([[0, 1, 1]])["y"].tolist() == [[2, 4]]


@pytest.mark.parametrize(
    "spoil",
    [lambda b: None, lambda b: b[:8], lambda b: b[1:], lambda b: b[::2], lambda b: b.toreadonly()],
    ids=["nothing", "short", "misaligned", "strided", "read-only"],
)
def test_a_bad_block_is_refused_and_returned(spoil):
    class Bad:
        def allocate(self, size, alignment):
            return spoil(memoryview(mmap.mmap(-1, 2 * size + 64)))

        def free(self, block):
            returned.append(block)

    returned = []
    with pytest.raises(gk.RunError, match="allocator's block"):
        gk.Executor(branching(), allocator=Bad()).run([X])
    assert len(returned) == 1


def test_the_caching_allocator_reuses_blocks_and_keeps_few():
    cache = gk.CachingAllocator(blocks=2)
    blocks = [cache.allocate(size, 64) for size in (1000, 2000, 4000)]
    for block in blocks:
        cache.free(block)
    assert cache.cached_bytes == 6000
    assert cache.allocate(1900, 64) is blocks[1] and cache.allocate(10, 64) is not blocks[2]
    cache.clear()
    assert cache.cached_bytes == 0


def test_a_kept_result_holds_about_its_own_size_and_a_dropped_one_goes():
    g = gk.Graph()
    g.output("y", -g.input("x", "float32", ("n",)))
    allocator, x = gk.CachingAllocator(), np.ones(1_000_000, np.float32)
    with gk.Executor(gk.compile(g), allocator=allocator) as executor:
        executor.run([x])
        kept = executor.run([x[:300_000]])
        assert allocator.cached_bytes == x.nbytes and kept["y"].size == 300_000
        for _ in range(200):
            executor.run([x[:10]])
        assert allocator.cached_bytes < 1000
