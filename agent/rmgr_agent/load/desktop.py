"""When a person last used the machine's own keyboard, mouse or touch screen.

Input devices serve X11 and Wayland alike. Where the agent may not read them, the idle hint that the desktop
gives logind stands in. Opening a device and asking logind can both hang, so `poll` belongs on a thread.
"""

from __future__ import annotations

import os
import select
import struct
import subprocess
import time
from contextlib import suppress

from rmgr_agent.load.logins import Logins
from rmgr_agent.load.procfs import names_in, read, uptime

# struct input_event: a time, then the type. Which key it was is padding here, and is never looked at.
_EVENT = struct.Struct("llH6x")
_EV_KEY, _EV_REL, _EV_ABS = 1, 2, 3
# KEY_ENTER, BTN_LEFT and BTN_TOUCH: a lid switch, an accelerometer or a drifting joystick has none.
_HANDS_ON_KEYS = 1 << 28 | 1 << 0x110 | 1 << 0x14A
_LONG_BITS = struct.calcsize("l") * 8


class Desktop:
    def __init__(
        self, logins: Logins, dev: str = "/dev", sys: str = "/sys", rescan_seconds: float = 3.0
    ) -> None:
        self._logins = logins
        self._directory = f"{dev}/input"
        self._classes = f"{sys}/class/input"
        self._rescan_seconds = rescan_seconds
        self._rescanned_at = -rescan_seconds
        self._devices: dict[str, int] = {}
        self._forbidden = 0
        self._hint_works = False
        # On the clock of `uptime`, so 0 is the boot.
        self.touched_at = 0.0

    @property
    def readable(self) -> bool:
        return bool(self._devices) or self._hint_works

    def poll(self) -> None:
        """Wait for input, until it is time to look for new devices."""
        if uptime() - self._rescanned_at >= self._rescan_seconds:
            self._open_devices()
            self._hint_works = not self._devices and self._ask_logind()
            self._rescanned_at = uptime()
        poller = select.poll()
        for descriptor in self._devices.values():
            poller.register(descriptor, select.POLLIN)
        if poller.poll(self._rescan_seconds * 1000):
            for name in list(self._devices):
                self._drain(name)

    def describe(self) -> str:
        if self._devices:
            return f"yes: {len(self._devices)} input devices"
        cause = (
            f"reading {self._directory} needs root or the group 'input'"
            if self._forbidden
            else f"there is no keyboard or pointer in {self._directory}"
        )
        return f"yes: only by logind's idle hint, as {cause}" if self._hint_works else f"no: {cause}"

    def close(self) -> None:
        while self._devices:
            os.close(self._devices.popitem()[1])

    def _open_devices(self) -> None:
        forbidden = 0
        for name in names_in(self._directory):
            if name.startswith("event") and name not in self._devices and self._is_for_hands(name):
                try:
                    self._devices[name] = os.open(f"{self._directory}/{name}", os.O_RDONLY | os.O_NONBLOCK)
                except OSError as error:
                    forbidden += isinstance(error, PermissionError)
        self._forbidden = forbidden

    def _is_for_hands(self, name: str) -> bool:
        keys = 0
        for word in read(f"{self._classes}/{name}/device/capabilities/key").split():
            keys = keys << _LONG_BITS | int(word, 16)
        return bool(keys & _HANDS_ON_KEYS)

    def _drain(self, name: str) -> None:
        try:
            events = os.read(self._devices[name], 4096 * _EVENT.size)
        except BlockingIOError:
            return
        except OSError:
            events = b""
        if not events:
            os.close(self._devices.pop(name))
        elif any(kind in (_EV_KEY, _EV_REL, _EV_ABS) for _, _, kind in _EVENT.iter_unpack(events)):
            self.touched_at = uptime()

    def _ask_logind(self) -> bool:
        answered = False
        for session in filter(None, (login.desktop for login in self._logins.current)):
            command = ["loginctl", "show-session", session, "-p", "IdleHint", "-p", "IdleSinceHintMonotonic"]
            with suppress(OSError, subprocess.SubprocessError, KeyError, ValueError):
                reply = subprocess.run(command, capture_output=True, text=True, timeout=5, check=True)
                hints = dict(line.split("=", 1) for line in reply.stdout.split())
                idle = 0.0
                if hints["IdleHint"] == "yes":
                    idle = max(0.0, time.monotonic() - int(hints["IdleSinceHintMonotonic"]) / 1e6)
                self.touched_at = max(self.touched_at, uptime() - idle)
                answered = True
        return answered
