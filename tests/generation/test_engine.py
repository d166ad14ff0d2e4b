"""Steps and pages: chunks, reuse, batches, threads and interruptions. None of them may change a token."""

import itertools
import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from tiny_language_models import VOCABULARY, reference_logits

import graphkiln as gk
from graphkiln.generation import pages

PAGE, CHUNK = 32, 512
RANDOM = {"temperature": 1, "seed": 5, "ignore_eos": True}


def prompt(length, seed=0):
    return np.random.default_rng(seed).integers(3, VOCABULARY, length).tolist()


def ids(generation):
    return [token.id for token in generation]


def alone(model, tokens, count):
    with gk.Generator(model, 1) as fresh:
        return ids(fresh.generate(tokens, max_tokens=count, **RANDOM))


def highest_page(steps):
    return max(step["tables"].max() for step in steps)


@pytest.fixture
def small_pool(monkeypatch):
    """It starts with one page, and keeps no more than it must."""
    monkeypatch.setattr(pages, "_RESERVED_BYTES", 0)
    monkeypatch.setattr(pages, "_SPARE_BYTES", 0)


def test_a_long_prompt_goes_in_chunks(tiny, generator, steps):
    expected = reference_logits(tiny.reference, tokens := prompt(CHUNK + 70))
    assert ids(generator.generate(tokens, max_tokens=1)) == [expected[-1].argmax()]
    assert [(len(step["ids"]), len(step["wanted"])) for step in steps] == [(CHUNK, 0), (70, 1)]
    assert abs(generator.logits(tokens) - expected).max() < 1e-4 * abs(expected).max()


def test_a_long_prompt_does_not_hold_up_decoding(generator, steps):
    next(short := generator.generate([5], ignore_eos=True))
    long = generator.generate(prompt(3 * CHUNK))
    next(short)
    assert len(steps) == 2 and len(steps[1]["ids"]) == CHUNK and long.finish_reason is None


def test_a_prompt_reuses_the_pages_that_it_shares(tiny, generator, steps):
    whole = (first := prompt(70)) + ids(generator.generate(first, max_tokens=30, **RANDOM))
    changed = [*whole[:40], 1, *whole[41:]]
    for tokens, reused in ([*whole, 9], 96), (whole[:64], 32), (changed, 32), (whole[32:], 0), (whole[:65], 64):
        expected = alone(tiny.model, tokens, 5)
        steps.clear()
        assert ids(answer := generator.generate(tokens, max_tokens=5, **RANDOM)) == expected
        assert (answer.reused_tokens, steps[0]["ids"].tolist()) == (reused, tokens[reused:])


@pytest.mark.parametrize("weights", [None, pytest.param("int4", marks=pytest.mark.slow)])
def test_generations_that_are_zipped_share_their_steps(tiny, steps, weights):
    model = gk.compile_language_model(tiny.folder, weights) if weights else tiny.model
    prompts = [prompt(length, length) for length in (1, 31, 32, 100)]
    expected, generator = [alone(model, tokens, 40) for tokens in prompts], gk.Generator(model, 2)
    steps.clear()
    answers = [generator.generate(tokens, max_tokens=40, **RANDOM) for tokens in prompts]
    assert [ids(column) for column in zip(*zip(*answers))] == expected
    assert len(steps) == 40
    assert {answer.finish_reason for answer in answers} == {"length"}


def test_threads_share_their_steps(tiny, generator, steps):
    prompts, barrier = [prompt(20, seed) for seed in range(4)], threading.Barrier(4)
    expected = [alone(tiny.model, tokens, 60) for tokens in prompts]
    steps.clear()

    def answer(tokens):
        generation = generator.generate(tokens, max_tokens=60, **RANDOM)
        barrier.wait()
        return [token.id for token in generation if barrier.wait() >= 0]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, prompts)) == expected
    assert len(steps) == 60


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 4))])
def test_pages_are_neither_leaked_nor_mixed_up(tiny, small_pool, steps, seed):
    """Sequences that start alike come and go at random, in a pool that has to grow and to evict."""
    random, generator = np.random.default_rng(seed), gk.Generator(tiny.model, 1)
    prompts = [prompt(length, family) for family in range(3) for length in (30, 64, 90)]
    expected, live = [alone(tiny.model, tokens, 12) for tokens in prompts], [iter(())] * 3
    steps.clear()
    for _ in range(300):
        if not (pair := next(live[slot := random.integers(3)], None)) or random.random() < 0.1:
            number = random.integers(len(prompts))
            live[slot] = zip(generator.generate(prompts[number], max_tokens=12, **RANDOM), expected[number])
        assert not pair or pair[0].id == pair[1]
    assert highest_page(steps) < 3 * 4


def test_the_pages_that_were_left_longest_ago_go_first(tiny, steps):
    generator = gk.Generator(tiny.model, 1, context=4 * PAGE)

    def reused(seed):
        list(answer := generator.generate(prompt(2 * PAGE + 1, seed), max_tokens=1))
        return answer.reused_tokens // PAGE

    assert [reused(seed) for seed in (0, 1, 0, 2, 3, 2, 1)] == [0, 0, 2, 0, 0, 2, 0]
    assert highest_page(steps) < 4 + 3


def test_memory_follows_the_tokens_in_use(tiny):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096

    before, generator = resident(), gk.Generator(tiny.model, 1)
    assert generator.context == 1_000_000  # which would take 512 MB
    assert len(ids(generator.generate(prompt(100), max_tokens=20, ignore_eos=True))) == 20
    assert resident() - before < 32 << 20


def test_a_sequence_with_no_room_fails_alone(tiny, small_pool, monkeypatch):
    expected, generator = alone(tiny.model, [5], 9), gk.Generator(tiny.model, 1)

    def refuse(size):
        raise OSError

    monkeypatch.setattr(pages, "zero_pages", refuse)
    small, large = generator.generate([5], max_tokens=9, **RANDOM), generator.generate(prompt(100))
    assert ids(small) == expected
    with pytest.raises(gk.RunError, match="not enough memory"):
        next(large)


def test_a_generation_that_nobody_reads_costs_little(tiny, generator, steps):
    kept, closed, _ = (generator.generate([n], **RANDOM) for n in (5, 6, 7))
    token = next(_)  # A token does not keep its generation going.
    del _
    closed.close()
    steps.clear()
    list(generator.generate([8], max_tokens=20, **RANDOM))
    assert [len(step["ids"]) for step in steps] == [2] * 3 + [1] * 17
    assert ids(itertools.islice(kept, 10)) == alone(tiny.model, [5], 10)
    assert (list(closed), closed.finish_reason, [token.id]) == ([], "closed", alone(tiny.model, [7], 1))


def interrupted(work, at):
    """Raise KeyboardInterrupt where a signal can: as a function starts, or as a built-in one returns."""
    count = itertools.count()

    def watch(frame, event, _):
        if event in ("call", "c_return") and "graphkiln/generation" in frame.f_code.co_filename and next(count) == at:
            raise KeyboardInterrupt

    with suppress(KeyboardInterrupt):
        try:
            sys.setprofile(watch)
            work()
        finally:
            sys.setprofile(None)
    return next(count) > at


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("stride", [29, pytest.param(1, marks=pytest.mark.slow)])
def test_an_interruption_anywhere_changes_no_token(tiny, small_pool, steps, stride):
    prompts, generator = [prompt(PAGE - 1), prompt(PAGE + 1)], gk.Generator(tiny.model, 1)
    options = {"max_tokens": 2, "stop": "no such text", **RANDOM}
    expected = [list(generator.generate(tokens, **options)) for tokens in prompts]
    texts, logits = ["".join(token.text for token in each) for each in expected], generator.logits(prompts[1])
    for at in itertools.count(0, stride):
        answers = [generator.generate(tokens, **options) for tokens in prompts]
        happened = interrupted(lambda: (list(answers[0]), generator.logits([5]), list(answers[1])), at)  # noqa: B023
        for answer, tokens, text in zip(answers, expected, texts):
            rest = list(answer)
            assert (rest, answer.text) == (tokens[len(tokens) - len(rest) :], text)
        if not happened:
            break
    assert at > 300 and highest_page(steps) < 5
    assert np.array_equal(generator.logits(prompts[1]), logits)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_the_child_of_a_fork_goes_on_from_the_middle_of_another_threads_step(tiny, generator, monkeypatch):
    expected, answer = alone(tiny.model, prompt(40), 9), generator.generate(prompt(40), max_tokens=9, **RANDOM)
    inside, forked, run = threading.Event(), threading.Event(), gk.Executor.run

    def paused(*arguments):
        if not inside.is_set():
            inside.set()
            forked.wait()
        return run(*arguments)

    monkeypatch.setattr(gk.Executor, "run", paused)
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(ids(answer) != expected), daemon=True)
    with ThreadPoolExecutor(1) as pool:
        own = pool.submit(ids, answer)
        inside.wait()
        child.start()
        forked.set()
        child.join(60)
    assert (child.exitcode, own.result()) == (0, expected)
