"""What one look at the driver shows."""

from __future__ import annotations

from msgspec import Struct

# A character device's major number, and the first and the last of some minor numbers.
Nodes = tuple[int, int, int]


class Client(Struct, frozen=True):
    """A process that has a GPU open."""

    pid: int
    computes: bool
    draws: bool
    mem: int | None = None
    # Its share of the GPU's time.
    use: float | None = None
    # Neither is known once it has ended, or if it is in another pid namespace.
    name: str | None = None
    user: str | None = None
    of_job: bool = False


class Device(Struct, frozen=True):
    """A card, or a MIG instance."""

    uuid: str
    # The card's PCI address.
    bus: str
    model: str = ""
    mem: int = 0
    free: int | None = None
    use: float | None = None
    other_use: float | None = None
    clients: tuple[Client, ...] = ()
    # What a job must be able to open to use it. Empty where the driver does not say.
    nodes: tuple[Nodes, ...] = ()
    # Why it cannot be used, in words that follow "GPU 0".
    fault: str | None = None
    # Where the driver does not, an empty `clients` says nothing.
    lists_clients: bool = True


class Survey(Struct, frozen=True):
    # In the order of the PCI bus.
    devices: tuple[Device, ...] = ()
    # The nodes that lead to any GPU.
    guarded: tuple[Nodes, ...] = ()
    # Why each card that did not even give its name is of no use, in words like those of `Device.fault`.
    silent: tuple[str, ...] = ()
    has_mig: bool = False
    # Why NVML could not be asked at all.
    error: str | None = None
    driver: str = ""
    # How long the look took.
    seconds: float = 0.0
