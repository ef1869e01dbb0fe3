"""The host's place in a cluster: joining it, knowing its masters, and finding the one that leads."""

from __future__ import annotations

import asyncio
import logging
import random
import ssl
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import NoReturn

from rmgr.model.errors import Refusal
from rmgr.system import daemon
from rmgr.wire import messages as wire
from rmgr.wire.jointoken import JoinToken, fingerprint
from rmgr_agent import joining
from rmgr_agent.dialer import Dialer, StillDialing
from rmgr_agent.jobs.runner import Runner
from rmgr_agent.joining import CONNECTION_ERRORS, Identity
from rmgr_agent.local import Pipe
from rmgr_agent.owner import Owner
from rmgr_agent.statefiles import StateFile

_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 0.05, 2.0
_RELAY_SECONDS = 3.0
# While a standby answers, a leader is at most this far off.
_TAKE_OVER_SECONDS, _STANDBY_RETRY_SECONDS = 5.0, 0.4
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Options:
    directory: str
    name: str
    token: JoinToken | None = None
    # In place of the addresses in the token and from the master.
    masters: tuple[str, ...] = ()
    # "auto", "off" or a path; None where the keeper is a service of its own.
    cgroup: str | None = "auto"


def identity_file(directory: str) -> StateFile[Identity]:
    return StateFile(directory, "identity.json", Identity)


class Membership:
    def __init__(
        self, options: Options, identity: Identity | None, dialer: Dialer, runner: Runner, owner: Owner
    ) -> None:
        self.identity = identity
        self._options, self._token = options, options.token
        self._dialer, self._runner, self._owner = dialer, runner, owner
        self._keeps_attempts = False

    def forget_token(self) -> None:
        """Once it has been welcomed, a host that is removed must not join again by itself."""
        self._token = None

    def addresses(self) -> tuple[str, ...]:
        known = self.identity.masters if self.identity else ()
        return self._options.masters or tuple(
            dict.fromkeys((*(self._token.masters if self._token else ()), *known))
        )

    async def stay_linked(self, hold_link: Callable[[str], Awaitable[tuple[Exception, bool]]]) -> NoReturn:
        """`hold_link` returns why the link to that address ended, and whether it was welcomed."""
        delay, complaints = _FIRST_RETRY_SECONDS, daemon.Throttle(300.0)
        while True:
            for address in self.addresses():
                try:
                    await self._join_if_needed(address)
                    why, welcomed = await hold_link(address)
                except StillDialing:
                    continue
                except (*CONNECTION_ERRORS, Refusal) as error:
                    why, welcomed = error, False
                if isinstance(why, Refusal) and why.status < 500:
                    await self._take_refusal(why)
                elif welcomed:
                    log.warning("lost the master at %s: %s", address, why)
                    delay, complaints = _FIRST_RETRY_SECONDS, daemon.Throttle(300.0)
                    break
                elif isinstance(why, Refusal) and why.code == "not_leader":
                    delay = min(delay, _STANDBY_RETRY_SECONDS)
                    if complaints.allows(address):
                        log.info("the master at %s does not lead: %s", address, why)
                elif complaints.allows(address):
                    other = isinstance(why, ssl.SSLCertVerificationError)
                    cause = "it belongs to another cluster" if other else str(why) or "no answer"
                    log.warning("cannot reach the master at %s, and will keep trying: %s", address, cause)
            else:
                self._owner.take_over()
            await asyncio.sleep(random.uniform(delay / 2, delay))
            interval = self._owner.settings.exchange_interval if self._owner.settings else 1.0
            delay = min(2 * delay, _LAST_RETRY_SECONDS, max(2 * interval, 0.5))

    async def _take_refusal(self, refusal: Refusal) -> None:
        identity = self.identity
        if refusal.code not in ("unauthenticated", "forbidden") or identity is None or not identity.joined:
            raise refusal
        if refusal.code == "forbidden":
            # An admin has said that this host's jobs are dead, and some may be running elsewhere.
            await self._runner.abandon_all()
        if self._token is None:
            raise Refusal(refusal.code, f"{refusal}; join again with --join")
        # The same cluster, restored from a backup older than this host, kills no attempt that it does not know.
        self._keeps_attempts = True
        identity.joined = False

    async def _join_if_needed(self, address: str) -> None:
        token, identity, file = self._token, self.identity, identity_file(self._options.directory)
        if token is None:
            return
        if (
            identity is None
            or fingerprint(identity.ca) != token.ca_fingerprint
            or identity.name != self._options.name
        ):
            identity = joining.new_identity(
                self._options.name, await joining.fetch_ca(address, token), token.masters
            )
            # One that has joined is given up only once another has taken its place.
            if self.identity is None or not self.identity.joined:
                file.write(identity)
                self.identity = identity
        if not identity.joined:
            await joining.join(address, identity, token)
            self._dialer.hang_up()
            if not self._keeps_attempts:
                await self._runner.abandon_all()
            self._owner.forget_locks()
            identity.joined, identity.epoch = True, 0
            file.write(identity)
            self.identity = identity
            log.info("joined the cluster as %s", self._options.name)

    def remember(self, epoch: int, masters: tuple[str, ...]) -> None:
        identity = self.identity
        assert identity
        if (epoch, masters) != (identity.epoch, identity.masters):
            identity.epoch, identity.masters = epoch, masters
            try:
                identity_file(self._options.directory).write(identity)
            except OSError as error:
                log.warning("cannot write %s: %s", error.filename, error.strerror)

    async def open_relay(self, user: str, linked_to: Callable[[], str | None]) -> Pipe:
        identity, failure = self.identity, Exception()
        if identity is None or not identity.joined:
            raise ConnectionError("it has not joined yet")
        greeting, deadline = (
            wire.Relay(self._options.name, identity.key, user),
            time.monotonic() + _TAKE_OVER_SECONDS,
        )
        while True:
            met_standby = False
            for address in [linked] if (linked := linked_to()) else self.addresses():
                try:
                    _, reader, writer = await joining.greet(address, identity.ca, greeting, _RELAY_SECONDS)
                    return reader, writer
                except (*CONNECTION_ERRORS, Refusal) as error:
                    failure = error
                    code = error.code if isinstance(error, Refusal) else None
                    # A standby that has just taken the lease says that it is not serving yet.
                    taking_over = code == "store_unavailable" and len(self.addresses()) > 1
                    met_standby |= code == "not_leader" or taking_over
            if not met_standby or time.monotonic() > deadline:
                raise failure
            await asyncio.sleep(_STANDBY_RETRY_SECONDS)
