"""What one survey shows of a job's use of its GPUs. No I/O."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from rmgr_agent.gpus.inventory import Stock
from rmgr_agent.gpus.survey import Device


class GpuSample(NamedTuple):
    # How many of its GPUs were busy, in sum; the most bytes on any one; and those on which it had a process.
    busy: float | None = None
    mem: int | None = None
    opened: frozenset[str] | None = None


def _can_tell_whose(device: Device) -> bool:
    """A process with no name has just ended, or is in another pid namespace, and may be the job's."""
    return device.lists_clients and all(
        client.of_job or client.name or not client.computes for client in device.clients
    )


def sample_gpus(stock: Stock, uuids: Sequence[str]) -> GpuSample:
    """A GPU has one job at a time, so what jobs do on it is that job's. A desktop's share is left out."""
    devices = [device for uuid in uuids if (device := stock.device(uuid)) and not device.fault]
    if len(devices) < len(uuids) or not all(map(_can_tell_whose, devices)):
        return GpuSample()
    busy = [max(0.0, d.use - d.other_use) for d in devices if d.use is not None and d.other_use is not None]
    own = {device.uuid: [client.mem for client in device.clients if client.of_job] for device in devices}
    has_sizes = not any(None in sizes for sizes in own.values())
    return GpuSample(
        sum(busy) if len(busy) == len(devices) else None,
        max(sum(filter(None, sizes)) for sizes in own.values()) if has_sizes else None,
        frozenset(uuid for uuid, sizes in own.items() if sizes),
    )
