"""What an attempt's record says of its use, from the reports of one host or several."""

from rmgr.core.ops import actions
from rmgr.model.features import FEATURES
from rmgr.model.measures import Measures
from rmgr.model.reasons import Reason
from rmgr.model.records import Result
from rmgr.model.series import Series, pack, unpack
from rmgr.wire.messages import TaskUsage
from tests.core.harness import G, Lab


def series(cpus):
    return Series(-20.0, 10, pack([cpus, cpus]), pack([1, 1]))


def report(lab, host, id, **figures):
    lab.agents[host].say(lab.agents[host].attempt(id), **figures)


def test_gpu_time_is_run_time_and_an_old_agent_leaves_the_use_unknown():
    lab = Lab(gpus=2)
    id = lab.submit(gpus=2, mem=G)
    lab.tick(10)
    lab.act(actions.suspend, id)
    lab.tick(20)
    lab.act(actions.resume, id)
    lab.finish(id, lab.submit())
    on_gpus, plain = lab.store.attempts
    assert (on_gpus.gpu_seconds, on_gpus.suspended_seconds, on_gpus.mem) == (20, 20, G)
    assert (on_gpus.gpu_use, on_gpus.peak_gpu_mem, plain.gpu_seconds, plain.mem) == (None, None, 0, 0)


def test_an_agent_that_has_forgotten_lowers_no_peak():
    lab = Lab(gpus=1)
    id = lab.submit(gpus=1)
    report(lab, "a", id, cpu_seconds=9.0, peak_mem=G, measures=Measures(peak_gpu_mem=2 * G))
    lab.settle()
    lab.finish(id, cpu_seconds=0.0, peak_mem=1, measures=Measures(peak_gpu_mem=1))
    (attempt,) = lab.store.attempts
    assert (attempt.cpu_seconds, attempt.peak_mem, attempt.peak_gpu_mem) == (9, G, 2 * G)


def on_two_hosts(other_measures, other_series):
    lab = Lab(hosts="a b", gpus=1)
    id = lab.submit(slots=8, pe="mpi", gpus=1, mem=8 * G, retries=1)
    _, other = lab.where(id)
    lab.tick(20)
    report(lab, other, id, peak_mem=3 * G, measures=other_measures, series=other_series)
    lab.settle()
    lab.finish(id, code=1, peak_mem=G, measures=Measures(1.0, 4.0, 0.8, G, 1), series=series(4))
    return lab, id


def test_hosts_are_added_up_and_the_next_attempt_starts_afresh():
    lab, id = on_two_hosts(Measures(0.5, 1.0, 0.2, 2 * G, 0), series(1))
    (attempt,) = lab.store.attempts
    assert (attempt.gpus, attempt.gpu_seconds, attempt.mem, attempt.fullest) == (2, 40, 8 * G, 0.75)
    assert attempt.measures == Measures(0.5, 5.0, 0.5, 2 * G, 1)
    assert (attempt.series.start, unpack(attempt.series.cpus, 2)) == (attempt.started_at, [5, 5])
    lab.tick(60)
    lab.finish(id)
    assert (lab.store.attempts[1].series, lab.store.attempts[1].measures) == (None, None)


def test_what_one_host_does_not_say_is_unknown_for_the_whole():
    (attempt,) = on_two_hosts(None, None)[0].store.attempts
    assert (attempt.gpu_seconds, attempt.measures, attempt.series) == (40, None, None)


def test_a_tasks_record_books_nothing_again():
    lab = Lab(gpus=1)
    id = lab.submit(gpus=1, mem=G)
    lab.finish(id, cpu_seconds=5.0, tasks=(TaskUsage("t", Result(Reason("exit"), 0), 4.0, 3.0),))
    task, attempt = lab.store.attempts
    assert (task.gpu_seconds, task.mem, task.cpu_seconds, task.task_cpu_seconds) == (0, 0, 3, 0)
    assert (attempt.cpu_seconds, attempt.task_cpu_seconds) == (2, 3)


def test_hosts_with_more_gpus_weigh_more():
    lab = Lab(hosts="a b", gpus=3, features=tuple(FEATURES))
    id = lab.submit(tasks=4, gpus_per_task=1)
    first, other = (len(part.gpus) for part in lab.record(id).parts)
    report(lab, lab.record(id).parts[1].host, id, measures=Measures(gpu_use=0.0))
    lab.settle()
    lab.finish(id, measures=Measures(gpu_use=1.0))
    (attempt,) = lab.store.attempts
    assert (attempt.gpus, attempt.uneven_gpus, attempt.gpu_use) == (4, (first, other), first / 4)
