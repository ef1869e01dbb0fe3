"""NVIDIA GPUs through NVML. A driver's calls can hang, so `read` belongs on a thread."""

from __future__ import annotations

import time
from contextlib import suppress
from typing import Any, NamedTuple

from rmgr_agent.load.census import belongs_to_job
from rmgr_agent.load.procfs import read_process

# These can hold a compute context just to draw or stream the screen. The names are cut as in /proc.
_DISPLAY_SERVERS = (b"Xorg", b"Xwayland", b"gnome-shell", b"gnome-remote-de", b"kwin_wayland", b"kwin_x11")
_LOOK_BACK_SECONDS = 2.0


class _Reading(NamedTuple):
    use: float | None
    free_bytes: float | None
    other_use: float | None


class Gpus:
    def __init__(self) -> None:
        self.ids: list[str] = []
        self.in_use: list[int] = []
        self.status = "no: NVML has not answered"
        self._discovered = False
        self._nvml: Any = None
        self._handles: list[Any] = []

    def read(self) -> dict[str, float]:
        if not self._discovered:
            self._discover()
            self._discovered = True
        readings, in_use = [], []
        for position, handle in enumerate(self._handles):
            computing = self._ask("nvmlDeviceGetComputeRunningProcesses", handle)
            pids = None if computing is None else {process.pid for process in computing}
            if position in self.in_use if pids is None else any(map(_withholds, pids)):
                in_use.append(position)
            readings.append(self._measure(handle, pids))
        self.in_use = in_use
        load = {}
        if uses := [reading.use for reading in readings if reading.use is not None]:
            load["gpu_ut"] = sum(uses) / len(uses)
        if free := [reading.free_bytes for reading in readings if reading.free_bytes is not None]:
            load["gpu_mem"] = sum(free)
        if others := [reading.other_use for reading in readings if reading.other_use is not None]:
            load["gpu_other"] = max(others)
        return load

    def close(self) -> None:
        if self._nvml is not None:
            self._ask("nvmlShutdown")

    def _discover(self) -> None:
        try:
            import pynvml
        except ImportError:
            self.status = "no: the extra 'gpu' (nvidia-ml-py) is not installed"
            return
        try:
            pynvml.nvmlInit()
            count = pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError as error:
            self.status = f"no: NVML says: {error}"
            return
        self._nvml = pynvml
        for position in range(count):
            # One GPU that is broken or forbidden should not hide the others.
            with suppress(pynvml.NVMLError):
                handle = pynvml.nvmlDeviceGetHandleByIndex(position)
                self.ids.append(str(pynvml.nvmlDeviceGetUUID(handle)))
                self._handles.append(handle)
        self.status = f"yes: {len(self.ids)} of {count} GPUs" if self.ids else "no: NVML finds no usable GPU"

    def _ask(self, function: str, *arguments: object) -> Any:
        try:
            return getattr(self._nvml, function)(*arguments)
        except self._nvml.NVMLError:
            return None

    def _measure(self, handle: object, computing: set[int] | None) -> _Reading:
        rates = self._ask("nvmlDeviceGetUtilizationRates", handle)
        memory = self._ask("nvmlDeviceGetMemoryInfo", handle)
        use = None if rates is None else rates.gpu / 100
        free_bytes = None if memory is None else float(memory.free)
        return _Reading(use, free_bytes, self._other_use(handle, computing, use))

    def _other_use(self, handle: object, computing: set[int] | None, use: float | None) -> float | None:
        since_us = int((time.time() - _LOOK_BACK_SECONDS) * 1e6)
        try:
            samples = self._nvml.nvmlDeviceGetProcessUtilization(handle, since_us)
        except self._nvml.NVMLError as error:
            if error.value == self._nvml.NVML_ERROR_NOT_FOUND:
                return 0.0
            # Without figures by process, the device's use can be laid at one door only if there is just one.
            if computing is None:
                return None
            of_jobs = set(filter(belongs_to_job, computing))
            return use if not of_jobs else 0.0 if of_jobs == computing else None
        newest = {sample.pid: sample.smUtil for sample in sorted(samples, key=lambda each: each.timeStamp)}
        # A process that has ended may have been a job's. One in another pid namespace is still listed.
        percent: int = sum(
            share
            for pid, share in newest.items()
            if not belongs_to_job(pid) and (pid in (computing or ()) or read_process(pid))
        )
        return min(1.0, percent / 100)


def _withholds(pid: int) -> bool:
    process = read_process(pid)
    return process is None or not (process.comm in _DISPLAY_SERVERS or belongs_to_job(pid))
