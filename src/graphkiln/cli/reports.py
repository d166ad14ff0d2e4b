"""What the commands found, laid out for a person to read."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from graphkiln.cli.terminal import print_line, print_table
from graphkiln.runtime.subscribers.profiler import KernelTime
from graphkiln.tools.bench import Benchmark
from graphkiln.tools.summary import Summary, Temporary, Tensor
from graphkiln.tools.timing import Latency

if TYPE_CHECKING:
    from graphkiln.tools.demo import Demo
    from graphkiln.tools.roofline import Roofline

_NODES_SHOWN, _SLOWEST_SHOWN = 3, 20


def print_tensors(title: str, tensors: Iterable[Tensor]) -> None:
    print_table(title, [(x.name, x.dtype, f"[{', '.join(map(str, x.shape))}]") for x in tensors])


def print_compiled(path: str, summary: Summary, file_bytes: int, seconds: float) -> None:
    arena = "sized at each run" if summary.memory.arena_bytes is None else _bytes(summary.memory.arena_bytes)
    print_line(
        f"Wrote {path} ({_bytes(file_bytes)}) for {', '.join(summary.targets)} in {seconds:.1f} s: "
        f"{_count(len(summary.kernels), 'kernel')}, arena {arena}."
    )


def print_summary(summary: Summary) -> None:
    if language := summary.language:
        defaults = ", ".join(f"{name}={value}" for name, value in vars(language.sampling).items() if value != ())
        facts = {
            "architecture": language.architecture,
            "context": f"{language.context:,} tokens",
            "end tokens": ", ".join(map(str, language.end_ids)) or "none",
            "sampling": defaults,
            "chat template": "no" if language.chat_template is None else "yes",
        }
        print_table("Language model", facts.items())
    print_tensors("Inputs", summary.inputs)
    print_tensors("Outputs", summary.outputs)
    print_tensors("Variables", summary.variables)
    print_table("Bounds", [(name, f"{low} to {high}") for name, (low, high) in summary.bounds.items()])
    rows = [
        (str(number), str(k.stream), k.kind, k.strategy, _flops(k.flops), _bytes(k.bytes_moved), _nodes(k.nodes))
        for number, k in enumerate(summary.kernels)
    ]
    header = ("#", "stream", "kind", "strategy", "flops", "moves", "nodes")
    print_table(f"Kernels for {summary.target}", rows, header, (0, 1, 4, 5))
    sizes = {
        "arena": summary.memory.arena_bytes,
        "its lower bound": summary.memory.lower_bound_bytes,
        "without reuse": summary.memory.without_reuse_bytes,
        "weights": summary.memory.weight_bytes,
        "code": summary.code_bytes,
    }
    print_table("Memory", [(name, "depends on the sizes" if n is None else _bytes(n)) for name, n in sizes.items()])


def print_buffers(buffers: Sequence[Temporary]) -> None:
    rows = []
    for b in buffers:
        place = "at entry" if b.offset is None else str(b.offset), str(b.size)
        rows.append(
            (b.name, b.memory, *place, f"{b.first_step} to {b.last_step}", ", ".join(map(str, b.streams)), b.note)
        )
    print_table("Buffers, in bytes", rows, ("name", "in", "offset", "size", "kernels", "streams", "notes"), (2, 3))
    if not rows:
        print_line("The model has no temporary buffers.")


def print_groups(summary: Summary, loops: bool) -> None:
    """Each group's schedule, and why its neighbours stayed out."""
    print_line("Groups", "bold")
    for number, kernel in enumerate(summary.kernels):
        if kernel.loops:
            print_line(f"  {number} {kernel.schedule or kernel.group}")
            for line in (
                *kernel.loops[: None if loops else 0],
                *(f"not {r.node}: {r.reason}" for r in kernel.refusals),
            ):
                print_line(f"      {line}")


def print_demo(demo: "Demo") -> None:
    print_summary(demo.model)
    rows = [
        ("compile", f"{demo.compile_seconds:.2f} s, to a file of {_bytes(demo.file_bytes)}"),
        ("load", f"{demo.load_ms:.2f} ms"),
        ("run", f"{demo.latency.p50_ms:.3f} ms on {_count(demo.threads, 'thread')}"),
    ]
    print_table("Time", rows)
    print_line(f"The result matches the NumPy reference (error {demo.error:.1e}).", "green")


def print_benchmark(benchmark: Benchmark) -> None:
    if rates := benchmark.tokens:
        stages = [("prefill", rates.prompt_tokens, rates.prefill), ("decode", rates.new_tokens, rates.decode)]
        figures = [(name, f"{count:,}", f"{rate:,.1f}") for name, count, rate in stages]
        print_table(f"Generation, over {_count(rates.rounds, 'round')}", figures, ("", "tokens", "tokens/s"), (1, 2))
    else:
        print_tensors("Inputs", benchmark.inputs)
    rows, peer, memory = [_latency("graphkiln", benchmark.latency)], benchmark.against, benchmark.memory
    if peer:
        rows.append(_latency(f"{peer.engine} {peer.version}", peer.latency))
    what = "Latency of a step with one token" if rates else "Latency"
    title = f"{what} in ms, on {_count(benchmark.threads, 'thread')} ({benchmark.target})"
    print_table(title, rows, ("", "min", "p50", "p90", "p99", "runs/s", "runs"), range(1, 7))
    if peer:
        print_line(f"Speed-up over {peer.engine}: {peer.speed_up:.2f}. The outputs differ by {peer.error:.1e}.")
    sizes = {"arena": memory.arena_bytes, "weights": memory.weight_bytes, "process peak": memory.peak_resident_bytes}
    print_table("Memory", [(name, _bytes(size)) for name, size in sizes.items() if size is not None])
    if benchmark.profile and benchmark.roofline:
        _print_roofline(benchmark.profile, benchmark.roofline)
    elif benchmark.profile:
        _print_profile(benchmark.profile)


def _print_profile(kernels: Sequence[KernelTime]) -> None:
    slowest = sorted(kernels, key=lambda kernel: -kernel.ms)
    kinds: dict[str, list[KernelTime]] = {}
    for kernel in slowest:
        kinds.setdefault(kernel.kind, []).append(kernel)
    totals = [(sum(k.ms for k in ks), sum(k.share for k in ks), kind, len(ks)) for kind, ks in kinds.items()]
    by_kind = [(kind, str(count), f"{ms:.3f}", f"{share:.1%}") for ms, share, kind, count in sorted(totals)[::-1]]
    print_table("Time by kind", by_kind, ("kind", "kernels", "ms", "share"), (1, 2, 3))
    rows = []
    for k in slowest[:_SLOWEST_SHOWN]:
        figures = (f"{k.ms:.3f}", f"{k.share:.1%}", f"{k.gflops_per_second:.1f}", f"{k.gigabytes_per_second:.1f}")
        rows.append((str(k.step), k.kind, k.strategy, *figures, _nodes(k.nodes)))
    header = ("#", "kind", "strategy", "ms", "share", "GFLOP/s", "GB/s", "nodes")
    print_table(f"Time by kernel (the slowest {len(rows)} of {len(kernels)})", rows, header, (0, 3, 4, 5, 6))


def _print_roofline(kernels: Sequence[KernelTime], roofline: "Roofline") -> None:
    rates = [(f"{name} products", rate, "{:.0f} GFLOP/s") for name, rate in roofline.peaks.items()]
    rates.append(("main memory", roofline.gigabytes_per_second, "{:.1f} GB/s"))
    unknown = "not measured: the machine was busy"
    print_table("This machine", [(name, form.format(rate) if rate else unknown) for name, rate, form in rates])
    rows = []
    for k, limit in zip(kernels, roofline.kernels, strict=True):
        shares = ("-" if share is None else f"{share:.0%}" for share in (limit.of_peak, limit.of_bandwidth))
        figures = (f"{k.ms:.3f}", *shares, f"{limit.waiting_ms:.3f}", limit.bound or "-")
        rows.append((str(k.step), k.kind, k.strategy, *figures, _nodes(k.nodes)))
    header = ("#", "kind", "strategy", "ms", "of peak", "of bandwidth", "waiting", "bound by", "nodes")
    print_table("Kernels", rows, header, (0, 3, 4, 5, 6))
    total, waiting = sum(k.ms for k in kernels), sum(limit.waiting_ms for limit in roofline.kernels)
    at_peak = sum(k.ms * (1 if x.of_peak is None else x.of_peak) for k, x in zip(kernels, roofline.kernels))
    arithmetic = f"arithmetic at the peak would take {at_peak:.3f}, and " if all(roofline.peaks.values()) else ""
    print_line(f"Of {total:.3f} ms, {arithmetic}threads wait for {waiting:.3f}.")


def _latency(engine: str, x: Latency) -> tuple[str, ...]:
    times = (f"{ms:.3f}" for ms in (x.min_ms, x.p50_ms, x.p90_ms, x.p99_ms))
    return (engine, *times, f"{x.runs_per_second:,.1f}", f"{x.runs:,}")


def _nodes(names: Sequence[str]) -> str:
    more = len(names) - _NODES_SHOWN
    return ", ".join(names[:_NODES_SHOWN]) + (f" and {more} more" if more > 0 else "")


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _bytes(amount: int | str) -> str:
    return _scaled(amount, 1024, ("B", "KiB", "MiB", "GiB"))


def _flops(amount: int | str) -> str:
    return _scaled(amount, 1000, ("", "k", "M", "G"))


def _scaled(amount: int | str, base: int, units: Sequence[str]) -> str:
    if isinstance(amount, str):
        return amount
    power = sum(amount >= base**n for n in range(1, len(units)))
    return f"{amount / base**power:.{min(power, 1)}f} {units[power]}".rstrip()
