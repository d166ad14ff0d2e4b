"""No share is given of a limit that was not measured. The clocks are stand-ins, so nothing here is timed."""

from itertools import count
from types import SimpleNamespace

import pytest
from oracle import steps
from small_models import compiled, dense

from graphkiln.runtime.subscribers.profiler import KernelTime
from graphkiln.tools import roofline
from graphkiln.tools.bottleneck import bound_by


def kernel(gflops, gigabytes):
    return KernelTime(0, "matmul", "", (), 1.0, 1.0, gflops, gigabytes, 1.0)


def test_shares_need_a_probe_that_had_its_cores_and_that_no_product_beats(monkeypatch):
    def sample(own_ns):
        wall, own = count(0, 40_000_000), count(0, own_ns)
        monkeypatch.setattr(
            roofline, "time", SimpleNamespace(perf_counter_ns=wall.__next__, process_time_ns=own.__next__)
        )
        gauges.sample()

    gauges = roofline.Gauges(steps(compiled(dense)), "native", 1)
    sample(20_000_000)
    busy = gauges.roofline([kernel(1, 1)])
    assert (busy.peaks, busy.gigabytes_per_second) == ({"float32": None}, None)
    assert (busy.kernels[0].of_peak, busy.kernels[0].of_bandwidth, busy.kernels[0].bound) == (None, None, "memory")

    sample(40_000_000)
    quiet = gauges.roofline([])
    peak, bandwidth = quiet.peaks["float32"], quiet.gigabytes_per_second
    rates = [(0.5, 0.25), (0.25, 0.5), (0.9, 3), (0.1, 3)]
    limits = gauges.roofline([kernel(a * peak, b * bandwidth) for a, b in rates]).kernels
    assert [(x.of_peak, x.of_bandwidth) for x in limits] == [pytest.approx(pair) for pair in rates]
    assert [x.bound for x in limits] == ["arithmetic", "memory", "arithmetic", "memory"]
    assert gauges.roofline([kernel(1.05 * peak, 1)]).kernels[0].of_peak == 1
    beaten = gauges.roofline([kernel(4.96 * peak, 1)])
    assert (beaten.peaks["float32"], beaten.kernels[0].of_peak) == (None, None)


def test_without_limits_only_clear_cases_get_a_verdict():
    assert [bound_by(flops, 100) for flops in (0, 100, 1000, 10_000)] == ["memory", "memory", None, "arithmetic"]
    assert bound_by(0, 0) is None
