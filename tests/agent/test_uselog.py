"""What the agent makes of an attempt's samples, on a virtual clock."""

import math

import msgspec
import pytest
from msgspec.structs import replace

from rmgr.model.series import GIB, MOST_POINTS, merge, unpack
from rmgr.wire.messages import Report
from rmgr_agent.gpus.use import GpuSample
from rmgr_agent.jobs.attempt.uselog import UseLog
from rmgr_agent.jobs.processes.proctrack import Cgroup
from rmgr_agent.keeper.strays import Orphans

BEGAN = 5000.0


def run(log, since, until, cpus=1.0, mem=GIB, busy=1.0, running=True, every=1):
    for second in range(since + every, until + 1, every):
        now = BEGAN + second
        log.take_mem(now, mem, running)
        if log.gpus:
            log.take_gpus(now, GpuSample(busy, mem // 2, frozenset({"GPU-0"})), running)
        if second % 10 == 0:
            log.take_cpu(now, log.cpu_seconds + cpus * (second - log.cpu_at))
    return log


def column(series, name):
    return [None if math.isnan(value) else value for value in unpack(getattr(series, name), series.points)]


def test_a_short_job_adds_nothing_to_its_report():
    assert run(UseLog(BEGAN, 0), 0, 3).measures(BEGAN + 3, 0) is None


def test_a_month_fits_in_a_kilobyte_and_keeps_a_spike_of_one_second():
    log, month = run(UseLog(BEGAN, 1), 0, 500, cpus=2), 30 * 86400
    run(log, 500, 501, cpus=2, mem=8 * GIB)
    run(log, 510, 20010, cpus=2, every=30)
    run(log, month - 100, month, cpus=2)
    series = log.series(BEGAN + month)
    assert MOST_POINTS / 2 <= series.points <= MOST_POINTS and series.points * series.step >= month
    assert set(column(series, "cpus")) == {2.0} and column(series, "mem")[0] == 8
    sent = msgspec.msgpack.encode(Report("1", 1, "ended", series=series))
    assert len(sent) < 1100 and msgspec.msgpack.decode(sent, type=Report).series == series


def test_a_suspension_shows_in_the_series_and_not_in_the_mean():
    log = run(UseLog(BEGAN, 2), 0, 20, cpus=3, busy=1.5)
    run(log, 20, 60, cpus=0, busy=0.0, running=False)
    run(log, 60, 80, cpus=1, busy=0.5)
    measures, series = log.measures(BEGAN + 80, suspended=40), log.series(BEGAN + 80)
    assert (measures.gpu_use, measures.peak_cpus, measures.watched, measures.gpus_opened) == (0.5, 3, 1, 1)
    assert column(series, "cpus") == [3, 3, 0, 0, 0, 0, 1, 1]
    assert column(series, "gpus") == [1.5, 1.5, 0, 0, 0, 0, 0.5, 0.5]


def test_what_no_agent_saw_is_unknown():
    log = run(UseLog(BEGAN, 1), 0, 20)
    log = msgspec.msgpack.decode(msgspec.msgpack.encode(log), type=UseLog)
    run(log, 90, 100)
    measures, series = log.measures(BEGAN + 100, 0), log.series(BEGAN + 100)
    assert (measures.gpu_use, measures.peak_cpus, measures.gpus_opened) == (None, None, None)
    assert (measures.watched, measures.peak_gpu_mem) == (0.29, GIB // 2)
    assert column(series, "mem")[3:9] == column(series, "gpus")[3:9] == [None] * 6
    assert column(series, "cpus") == [1] * 10


def test_samples_ten_seconds_apart_leave_no_gap_and_are_coarse():
    log = run(UseLog(BEGAN, 0), 0, 220, every=11)
    assert set(column(log.series(BEGAN + 220), "mem")) == {1} and log.measures(BEGAN + 220, 0).watched == 0


def test_a_gpu_that_gives_no_use_still_has_its_memory():
    measures = run(UseLog(BEGAN, 1), 0, 20, busy=None).measures(BEGAN + 20, 0)
    assert (measures.gpu_use, measures.peak_gpu_mem) == (None, GIB // 2)


@pytest.mark.parametrize("later", [20, 10**9])
def test_two_hosts_are_added_up_by_time(later):
    one = replace(run(UseLog(BEGAN, 1), 0, 40, cpus=2).series(BEGAN + 40), start=0.0)
    other = replace(run(UseLog(BEGAN, 1), 0, 30, mem=4 * GIB).series(BEGAN + 30), start=float(later))
    both = merge(one, other)
    assert both == merge(other, one) and both.points <= MOST_POINTS
    if later == 20:
        assert (column(both, "cpus"), column(both, "mem")) == ([2, 2, 3, 3, 1], [1, 1, 5, 5, 4])
        assert (column(both, "gpus"), column(both, "gpu_mem")) == ([1, 1, 2, 2, 1], [0.5, 0.5, 2, 2, 2])


def test_a_cgroups_charge_leaves_out_the_cache_of_files(tmp_path):
    (tmp_path / "memory.stat").write_text("anon 700\nfile 9000\nshmem 20\nanon_thp 512\ninactive_anon 9\n")
    assert Cgroup(str(tmp_path), frozenset({"memory"}), list, Orphans()).charged_bytes() == 720
    assert Cgroup(str(tmp_path), frozenset(), list, Orphans()).charged_bytes() is None
