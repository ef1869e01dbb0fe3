"""The request that `rmgr stats` suggests, and above all when it suggests none."""

import pytest
from msgspec.structs import replace

from rmgr.model.measures import Measures
from rmgr.model.reasons import Reason
from rmgr.model.records import AttemptRecord, Needs, Result
from rmgr.model.units import parse_duration, parse_size
from rmgr.model.usageviews import Asked
from rmgr.policy.advice import Advice

G, HOUR = 2**30, 3600
ASKED = Asked(8, 32 * G, 4, None, 24 * HOUR)
MEASURES = Measures(watched=1.0, peak_cpus=2.02, gpu_use=0.2, peak_gpu_mem=G, gpus_opened=1)
DONE = AttemptRecord(
    "1", 1, "train", "ada", "normal", {"a": 8}, 8, 0, HOUR, Result(Reason("exit"), 0), time_limit=ASKED.time,
    run_seconds=HOUR, cpu_seconds=HOUR, peak_mem=4 * G, mem=ASKED.mem, gpus=4, measures=MEASURES,
)  # fmt: skip


def ended(code, **fields):
    return replace(DONE, result=Result(Reason(code), signal=9), **fields)


def measured(**fields):
    return replace(DONE, measures=replace(MEASURES, **fields))


def advise(*attempts, asked=ASKED, succeeded=True, whole=True, releases_gpus=False, **needs):
    needs = Needs(gpus=asked.gpus, **needs)
    return Advice(asked, needs, attempts, succeeded=succeeded, whole=whole, releases_gpus=releases_gpus)


def options(*attempts, **how):
    return {each.field: each.option.split()[1] for each in advise(*attempts, **how).suggestions}


def test_a_job_that_asked_for_too_much_of_everything():
    assert options(DONE) == {"mem": "6G", "time": "2h", "slots": "2", "gpus": "1"}


def test_a_good_request_is_left_alone():
    advice = advise(replace(measured(gpu_use=0.9), slots=2), asked=Asked(2, 7 * G, 1, None, 2 * HOUR))
    assert advice.suggestions == advice.notes == []


@pytest.mark.parametrize("how", [{"succeeded": False}, {"whole": False}])
def test_nothing_less_without_the_whole_story(how):
    advice = advise(DONE, **how)
    assert advice.suggestions == [] and "Less memory is not suggested" in advice.notes[0]


@pytest.mark.parametrize(
    "attempts",
    [
        [measured(watched=0.5)],
        [replace(DONE, run_seconds=5)],
        [replace(DONE, measures=None, mem=None, gpus=None)],
        [replace(DONE, peak_mem=0)],
        [ended("host_memory"), DONE],
        [ended("memory_limit", mem=16 * G), DONE],
        [replace(DONE, hosts={"a": 4, "b": 4}, fullest=0.6)],
        [DONE, replace(measured(watched=0.0), job="1.2")],
    ],
    ids=[
        "coarse",
        "short",
        "old",
        "unmeasured",
        "crowded_out",
        "killed_before",
        "one_full_host",
        "an_element",
    ],
)
def test_no_less_memory(attempts):
    assert "mem" not in options(*attempts)


def test_no_less_memory_where_it_must_hold_the_gpus_too():
    assert "mem" not in options(DONE, releases_gpus=True)


def test_a_limit_that_was_hit_is_doubled_however_low_the_samples():
    assert options(ended("memory_limit", peak_mem=G), succeeded=False) == {"mem": "64G"}
    assert options(ended("time_limit"), succeeded=False) == {"time": "2d"}


def test_a_limit_apart_from_the_booking_is_the_one_that_is_raised():
    killed, apart = ended("memory_limit"), replace(ASKED, mem_limit=40 * G)
    assert options(killed, asked=apart, succeeded=False) == {"mem_limit": "80G"}
    close = options(ended("running", peak_mem=30 * G), asked=apart, succeeded=False)
    assert close == {"mem": "45G", "mem_limit": "45G"}
    assert advise(killed, asked=apart, succeeded=False).suggestions[0].option == "--mem-limit 80G"


def test_a_running_job_close_to_its_limits_gets_more():
    close = ended("running", peak_mem=30 * G, run_seconds=22 * HOUR, cpu_seconds=16 * 22 * HOUR)
    assert options(close, succeeded=False) == {"mem": "45G", "time": "1d9h", "slots": "16"}


def test_time_counts_all_attempts_and_is_not_cut_after_a_time_limit():
    assert options(ended("moved", run_seconds=5 * HOUR), DONE)["time"] == "12h"
    assert "time" not in options(ended("time_limit", time_limit=HOUR), DONE)


def test_fewer_slots_keep_the_memory_that_went_with_them():
    assert options(measured(watched=0.0), mem_per_slot=4 * G).items() >= {("slots", "2"), ("mem", "32G")}


def test_a_request_in_tasks_and_hosts_keeps_its_shape():
    shaped = options(DONE, tasks=8, gpus_per_job=4, mem_per_host=16 * G)
    assert shaped == {"mem_per_host": "3G", "time": "2h"}


def test_slots_and_gpus_go_by_peaks_that_are_known():
    assert options(measured(peak_cpus=7.5, gpus_opened=4)).keys() == {"mem", "time"}
    assert options(measured(peak_cpus=None, gpus_opened=None)).keys() == {"mem", "time"}
    assert "busy for 20% of the time" in advise(measured(gpus_opened=4)).notes[0]


@pytest.mark.parametrize("scale", [1.7**power for power in range(20)])
def test_what_is_typed_is_the_value_and_leaves_a_margin(scale):
    attempt = replace(DONE, peak_mem=int(scale * 10**8), run_seconds=scale * 100)
    mem, time = advise(attempt, asked=replace(ASKED, mem=2**50, time=10**9)).suggestions[:2]
    assert parse_size(mem.option.split()[1]) == mem.value >= 1.5 * attempt.peak_mem
    assert parse_duration(time.option.split()[1]) == time.value >= 2 * attempt.run_seconds
