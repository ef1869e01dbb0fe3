"""A better request, from what a job's attempts used. docs/reference/usage.md states the rules.

Asking for too much costs a wait, and asking for too little costs the work. So more is suggested on any sign, and
less memory or time only from runs that succeeded and were well measured.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from rmgr.model.measures import Measures
from rmgr.model.records import AttemptRecord, Needs
from rmgr.model.units import format_duration, format_size
from rmgr.model.usageviews import Asked, Suggestion

_MEM_MARGIN, _TIME_MARGIN, _CPU_MARGIN = 1.5, 2.0, 1.25
_LEAST_MEM, _LEAST_SECONDS = 256 * 2**20, 600
# Less is suggested only if it is at most this share of the request, and more from this share of a limit on.
_WORTH_IT, _CLOSE = 0.75, 0.9
# How long a run must be for its samples of memory, and of CPUs and GPUs, to say anything.
_MEM_SECONDS, _BUSY_SECONDS, _UNFINISHED_SECONDS = 10.0, 60.0, 600.0
_WELL_WATCHED = 0.9
_IDLE_GPU = 0.3
_OUT_OF_MEMORY = ("memory_limit", "host_memory")
_UNMEASURED = Measures()


def _round_size(size: float) -> int:
    """Up, to a size that `format_size` writes exactly."""
    unit = 2**26 if size <= 2**30 else 2**29 if size <= 2**33 else 2**30 if size <= 2**40 else 2**39
    return math.ceil(size / unit) * unit


def _round_time(seconds: float) -> int:
    """Up, to a duration that `format_duration` writes exactly."""
    unit = 60 if seconds <= 600 else 300 if seconds <= 7200 else 3600
    return math.ceil(seconds / unit) * unit


def _measures(attempt: AttemptRecord) -> Measures:
    return attempt.measures or _UNMEASURED


class Advice:
    def __init__(
        self,
        asked: Asked,
        needs: Needs,
        attempts: Sequence[AttemptRecord],
        *,
        succeeded: bool,
        whole: bool,
        releases_gpus: bool,
    ) -> None:
        """`attempts` are those that ran, and `whole` says that none is left out.

        With `releases_gpus`, its memory must hold that of its GPUs too.
        """
        self.suggestions: list[Suggestion] = []
        self.notes: list[str] = []
        self._asked, self._needs, self._attempts = asked, needs, attempts
        self._per_slot = not needs.mem and bool(needs.mem_per_slot)
        self._succeeded, self._whole, self._releases_gpus = succeeded, whole, releases_gpus
        if attempts:
            self._who = "it" if all(each.job == attempts[0].job for each in attempts) else "an element"
            self._memory()
            self._time()
            self._slots()
            self._gpus()

    def _suggest(self, field: str, value: int, why: str) -> None:
        if field == "mem" and self._needs.mem_per_host and self._asked.mem:
            field, value = "mem_per_host", _round_size(value * self._needs.mem_per_host / self._asked.mem)
        typed = format_size(value) if "mem" in field else format_duration(value) if field == "time" else value
        if field == "mem" and self._per_slot:
            why += "; give it in place of --mem-per-slot"
        self.suggestions.append(Suggestion(field, value, f"--{field.replace('_', '-')} {typed}", why))

    def _ended_by(self, *codes: str) -> list[AttemptRecord]:
        return [attempt for attempt in self._attempts if attempt.result.reason.code in codes]

    def _doubt(self) -> str | None:
        """Why what was seen may not be all that the job needs."""
        if not self._succeeded:
            return "only a job that has succeeded shows all that it needs"
        return None if self._whole else "it has too many attempts to look at them all"

    def _memory(self) -> None:
        booked = self._asked.mem
        # Each host has its own part of the limit, so the fullest one counts.
        peak = max(max(each.peak_mem, (each.fullest or 0) * (each.mem or 0)) for each in self._attempts)
        used = f"{self._who} used {format_size(peak)}"
        killed = self._ended_by("memory_limit")
        if not booked:
            if peak >= 2**30:
                self.notes.append(
                    f"No memory is booked, and {used}. With --mem, it gets a host that has room."
                )
        elif self._asked.mem_limit is None and any((each.mem or booked) >= booked for each in killed):
            why = f"{self._who} went over its memory limit; how much it needs is not known"
            self._suggest("mem", _round_size(max(2 * booked, _MEM_MARGIN * peak)), why)
        elif peak >= _CLOSE * booked:
            self._suggest("mem", _round_size(_MEM_MARGIN * peak), f"{used} of {format_size(booked)}")
        elif peak and (less := _round_size(max(_MEM_MARGIN * peak, _LEAST_MEM))) <= _WORTH_IT * booked:
            if doubt := self._doubt() or self._doubt_of_peak():
                self.notes.append(f"Less memory is not suggested: {doubt}.")
            else:
                self._suggest("mem", less, f"{used} of {format_size(booked)}")
        if limit := self._asked.mem_limit:
            to_book = max((each.value for each in self.suggestions), default=0)
            if killed and not self._succeeded:
                wanted = max(2 * limit, _MEM_MARGIN * peak, to_book)
                self._suggest("mem_limit", _round_size(wanted), f"{self._who} went over its memory limit")
            elif peak >= _CLOSE * limit or to_book > limit:
                wanted = max(_MEM_MARGIN * peak, to_book)
                self._suggest(
                    "mem_limit", _round_size(wanted), f"{used}, and is killed at {format_size(limit)}"
                )

    def _doubt_of_peak(self) -> str | None:
        if self._ended_by(*_OUT_OF_MEMORY):
            return "an attempt was killed for want of memory"
        if self._releases_gpus and self._asked.gpus:
            return "while it is suspended, its memory must hold that of its GPUs too"
        if any(
            each.run_seconds < _MEM_SECONDS or _measures(each).watched < _WELL_WATCHED
            for each in self._attempts
            if each.result.exit_code == 0
        ):
            return f"{self._who} was sampled too few times to be sure of its peak"
        return None

    def _time(self) -> None:
        if not (limit := self._asked.time):
            return
        longest = max(each.run_seconds for each in self._attempts)
        ran = f"{self._who} ran for {format_duration(longest)} of {format_duration(limit)}"
        if any((each.time_limit or limit) >= limit for each in self._ended_by("time_limit")):
            why = f"{self._who} reached its time limit; how long it needs is not known"
            self._suggest("time", _round_time(2 * limit), why)
        elif longest >= _CLOSE * limit:
            self._suggest("time", _round_time(max(1.5 * longest, limit + 1)), ran)
        elif not (self._doubt() or self._ended_by("time_limit")):
            # An attempt may have gone on from where the one before it stopped.
            by_job: dict[str, float] = {}
            for each in self._attempts:
                by_job[each.job] = by_job.get(each.job, 0.0) + each.run_seconds
            total = max(by_job.values())
            if (less := _round_time(max(_TIME_MARGIN * total, _LEAST_SECONDS))) <= _WORTH_IT * limit:
                self._suggest(
                    "time", less, f"{self._who} ran for {format_duration(total)} of {format_duration(limit)}"
                )

    def _long_enough(self) -> list[AttemptRecord]:
        least = _BUSY_SECONDS if self._succeeded else _UNFINISHED_SECONDS
        return [each for each in self._attempts if each.run_seconds >= least]

    def _slots(self) -> None:
        slots, long = self._asked.slots, self._long_enough()
        # How a job is spread over tasks and hosts is for its program to say.
        if self._needs.has_tasks or self._needs.whole_hosts:
            return
        if not long or any(len(each.hosts) > 1 or each.slots != slots for each in self._attempts):
            return
        mean = max(each.cpu_seconds / each.run_seconds for each in long)
        if mean > _CPU_MARGIN * slots and round(mean) > slots:
            self._suggest("slots", round(mean), f"{self._who} kept {mean:.1f} CPUs busy on average")
            return
        peaks = [_measures(each).peak_cpus for each in long]
        if None in peaks:
            return
        means = (each.cpu_seconds / max(each.run_seconds, 1.0) for each in self._attempts)
        peak = max(*filter(None, peaks), *means, 0.0)
        # A job with one busy thread is measured at a little over one CPU.
        if (fewer := max(1, math.ceil(peak - 0.1))) > _WORTH_IT * slots:
            return
        busy = f"at most {peak:.1f} CPUs were busy, with {slots} slots"
        if self._doubt():
            self.notes.append(f"So far {busy}.")
            return
        self._suggest("slots", fewer, busy)
        if self._per_slot and self._asked.mem and all(each.field != "mem" for each in self.suggestions):
            self._suggest("mem", _round_size(self._asked.mem), "fewer slots must not mean less memory")

    def _gpus(self) -> None:
        needs, long = self._needs, self._long_enough()
        # What --gpus says, unless something else decides its GPUs.
        gpus = 0 if needs.gpus_per_task or needs.gpus_per_job or needs.whole_hosts else needs.gpus
        if not (self._asked.gpus and long):
            return
        opened = [_measures(each).gpus_opened for each in self._attempts]
        uses = [use for each in long if (use := _measures(each).gpu_use) is not None]
        if None not in opened and (most := max(count or 0 for count in opened)) < gpus:
            seen = f"processes were seen on {f'only {most}' if most else 'none'} of its {gpus} GPU{'s' * (gpus > 1)}"
            seen += " on a host" * (gpus < self._asked.gpus)
            if self._doubt():
                self.notes.append(f"So far {seen}.")
            else:
                self._suggest("gpus", most, seen)
        elif uses and max(uses) < _IDLE_GPU:
            self.notes.append(
                f"Its GPUs were busy for {max(uses):.0%} of the time. It may be waiting for data or for its CPUs."
            )
