"""A look at the GPUs through NVML. Any call can hang in the kernel, so the agent's own process never imports this."""

from __future__ import annotations

import pwd
import time
from collections.abc import Callable
from functools import cache
from typing import Any

import pynvml
from msgspec.structs import replace

from rmgr_agent.gpus import nodes
from rmgr_agent.gpus.survey import Client, Device, Survey
from rmgr_agent.load.census import belongs_to_job
from rmgr_agent.load.procfs import number_after, read, read_process

_LOOK_BACK_SECONDS = 2.0
# These say that a figure is not to be had, and nothing against the card.
_NO_ANSWER = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_NOT_FOUND,
    pynvml.NVML_ERROR_INSUFFICIENT_SIZE,
)
_FAULTS = {pynvml.NVML_ERROR_GPU_IS_LOST: "is lost", pynvml.NVML_ERROR_RESET_REQUIRED: "needs a reset"}


class Nvml:
    def __init__(self) -> None:
        self._is_open = False

    def survey(self, stay_open: bool = False) -> Survey:
        """While NVML is open it holds every card's device, and no card can be reset."""
        began = time.monotonic()
        try:
            if not self._is_open:
                pynvml.nvmlInit()
                self._is_open = True
            survey = _survey()
        except pynvml.NVMLError as error:
            survey = Survey(error=f"NVML says: {error}")
        if self._is_open and (survey.error or not stay_open):
            self._is_open = False
            _figure(pynvml.nvmlShutdown)
        return replace(survey, guarded=nodes.of_all(), seconds=time.monotonic() - began)


def _ask(function: Callable[..., Any], *arguments: object) -> Any:
    """Raises NVMLError if the card is at fault."""
    try:
        return function(*arguments)
    except pynvml.NVMLError as error:
        if error.value not in _NO_ANSWER:
            raise
        return None


def _figure(function: Callable[..., Any], *arguments: object) -> Any:
    """For what a sound card may refuse with any error."""
    try:
        return function(*arguments)
    except pynvml.NVMLError:
        return None


def _fault(error: Any) -> str:
    return _FAULTS.get(error.value, f"has failed (NVML says: {error})")


def _survey() -> Survey:
    devices: list[Device] = []
    silent, has_mig = [], False
    for index in range(pynvml.nvmlDeviceGetCount()):
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            card = Device(pynvml.nvmlDeviceGetUUID(handle), _bus(handle) or f"{index:04x}")
        except pynvml.NVMLError as error:
            # CUDA does not count a card that is forbidden either.
            silent += [] if error.value == pynvml.NVML_ERROR_NO_PERMISSION else [_fault(error)]
            continue
        try:
            mode, minor = (
                _ask(pynvml.nvmlDeviceGetMigMode, handle),
                _ask(pynvml.nvmlDeviceGetMinorNumber, handle),
            )
            if mode and mode[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
                has_mig = True
                devices += _instances(handle, card, minor)
            else:
                devices.append(_whole(handle, card, minor))
        except pynvml.NVMLError as error:
            devices.append(replace(card, fault=_fault(error)))
    devices.sort(key=lambda device: (len(device.bus), device.bus))
    driver = _figure(pynvml.nvmlSystemGetDriverVersion) or ""
    return Survey(tuple(devices), silent=tuple(silent), has_mig=has_mig, driver=driver)


def _bus(handle: object) -> str | None:
    """As sysfs writes it."""
    if (pci := _ask(pynvml.nvmlDeviceGetPciInfo, handle)) is None:
        return None
    domain, _, rest = pci.busId.lower().partition(":")
    return f"{int(domain, 16):04x}:{rest}"


def _whole(handle: object, card: Device, minor: int | None) -> Device:
    card = _measure(handle, card)
    if _figure(pynvml.nvmlDeviceGetComputeMode, handle) == pynvml.NVML_COMPUTEMODE_PROHIBITED:
        card = replace(card, fault="is in the compute mode Prohibited")
    return replace(card, nodes=() if minor is None else nodes.of_card(minor, card.bus))


def _instances(handle: object, card: Device, minor: int | None) -> list[Device]:
    found = []
    for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        if (part := _ask(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, index)) is not None:
            ids = pynvml.nvmlDeviceGetGpuInstanceId(part), pynvml.nvmlDeviceGetComputeInstanceId(part)
            own = () if minor is None else nodes.of_instance(minor, *ids)
            found.append(_measure(part, Device(pynvml.nvmlDeviceGetUUID(part), card.bus, nodes=own)))
    model = _ask(pynvml.nvmlDeviceGetName, handle) or ""
    return found or [replace(card, model=model, fault="is in MIG mode and has no instance")]


def _measure(handle: object, device: Device) -> Device:
    memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
    rates = _figure(pynvml.nvmlDeviceGetUtilizationRates, handle)
    use = None if rates is None else rates.gpu / 100
    shares = _shares(handle)
    clients = _clients(handle, shares)
    return replace(
        device,
        model=_ask(pynvml.nvmlDeviceGetName, handle) or "",
        mem=memory.total if memory else 0,
        free=memory.free if memory else None,
        use=use,
        other_use=_other_use(clients, shares, use),
        clients=clients or (),
        lists_clients=clients is not None,
    )


def _shares(handle: object) -> dict[int, float] | None:
    since_us = int((time.time() - _LOOK_BACK_SECONDS) * 1e6)
    try:
        samples = pynvml.nvmlDeviceGetProcessUtilization(handle, since_us)
    except pynvml.NVMLError as error:
        # The binding raises SUCCESS where there is no sample to make room for.
        return {} if error.value in (pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_SUCCESS) else None
    return {sample.pid: sample.smUtil / 100 for sample in sorted(samples, key=lambda each: each.timeStamp)}


def _clients(handle: object, shares: dict[int, float] | None) -> tuple[Client, ...] | None:
    if (listed := _ask(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)) is None:
        return None
    listed += _figure(pynvml.nvmlDeviceGetMPSComputeRunningProcesses, handle) or []
    computing = {each.pid: each.usedGpuMemory for each in listed}
    listed = _figure(pynvml.nvmlDeviceGetGraphicsRunningProcesses, handle) or []
    drawing = {each.pid: each.usedGpuMemory for each in listed}
    clients = []
    for pid, mem in (drawing | computing).items():
        client = Client(
            pid, pid in computing, pid in drawing, mem, None if shares is None else shares.get(pid, 0.0)
        )
        # First, so that a job's process that ends just now is not taken for a stranger's.
        of_job = belongs_to_job(pid)
        uid, process = number_after(b"\nUid:", read(f"/proc/{pid}/status")), read_process(pid)
        if process and uid is not None:
            client = replace(client, name=_printable(process.comm), user=_user(int(uid)))
        clients.append(replace(client, of_job=of_job))
    return tuple(clients)


def _other_use(
    clients: tuple[Client, ...] | None, shares: dict[int, float] | None, use: float | None
) -> float | None:
    if shares is not None:
        # A process that has ended may have been a job's. One in another pid namespace is still listed.
        of_job = {client.pid: client.of_job for client in clients or ()}
        others = (pid for pid in shares if not of_job.get(pid, belongs_to_job(pid) or not read_process(pid)))
        return min(1.0, sum(shares[pid] for pid in others))
    if clients is None:
        return None
    # Without figures by process, the device's use can be laid at one door only if there is just one.
    doors = {client.of_job for client in clients if client.computes}
    return use if True not in doors else 0.0 if doors == {True} else None


def _printable(name: bytes) -> str:
    return "".join(each if each.isprintable() else "?" for each in name.decode(errors="replace"))


@cache
def _user(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"user {uid}"
