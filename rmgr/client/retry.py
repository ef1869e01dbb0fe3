"""Which endpoint a request tries next, and when it gives up. No I/O, so that both transports share it.

Each endpoint is tried once, without a pause. If none serves, the request fails, unless it may have been
carried out or a master has answered before: then it goes round again, for a bounded time.
Where of several masters only standbys answer, it goes round for as long as one needs to take over.
"""

from __future__ import annotations

import os
import time

from rmgr.client.discovery import other_masters
from rmgr.client.messages import NotHttp
from rmgr.model.errors import Refusal
from rmgr.system.sockets import MASTER_TLS_NAME

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

    from rmgr.client.discovery import Endpoint

RETRY_SECONDS = 30.0
CONNECT_SECONDS = 5.0
_TAKE_OVER_SECONDS = 5.0
# Beyond the time for which a request asks to be held.
REPLY_SECONDS = 30.0
# A reply is late after the first of these, and worth a word after the second.
_SLOW_SECONDS, _SILENT_SECONDS = 2.0, 5.0
# A master that dies breaks one connection, and then refuses the next.
_SUSPECT_HANG_UPS = 3
# OpenSSL's X509_V_ERR_PERMITTED_VIOLATION.
_NAME_NOT_PERMITTED = 47
_WRONG_PORT = (
    "it speaks TLS and hangs up on every request, so it is probably the agents' port; "
    "RMGR_URL needs the master's HTTP port, usually one lower"
)
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.02, 0.5


class Masters:
    """The ways to one cluster, with the one that last served first."""

    def __init__(self, endpoints: list[Endpoint], retry_seconds: float = RETRY_SECONDS) -> None:
        self.endpoints = endpoints
        self.retry_seconds = retry_seconds
        self.reached = False
        # Wait for a master that has never answered too, unless the settings can lead to none.
        self.expected = False
        # What a master last said of the others.
        self.named = ""
        # Called once for a request that has been retrying for some seconds.
        self.on_outage: Callable[[str], None] | None = None
        # Called again and again while a request is held up, with the seconds so far. It may raise, to give up.
        self.on_delay: Callable[[float], None] | None = None


class Tries:
    """One request's way through the endpoints."""

    def __init__(self, masters: Masters) -> None:
        self._masters = masters
        self._round = list(masters.endpoints)
        self._causes: dict[str, str] = {}
        self._refusal: Refusal | None = None
        self._in_doubt: set[Endpoint] = set()
        self._hang_ups: dict[Endpoint, int] = {}
        self._wrong_ports: set[Endpoint] = set()
        self._misnamed: set[Endpoint] = set()
        self._met_standby = False
        self._started = time.monotonic()
        self._failing_since: float | None = None
        self._pause = _FIRST_PAUSE_SECONDS
        self._reported = False

    @property
    def endpoint(self) -> Endpoint:
        return self._round[0]

    def connected(self) -> None:
        # A restart of the site's daemons must never send a request on to the user's own cluster.
        cluster = self.endpoint.cluster
        self._round = [each for each in self._round if each.cluster == cluster]
        self._masters.endpoints = [each for each in self._masters.endpoints if each.cluster == cluster]

    def delayed(self, held_seconds: float) -> None:
        # Passing over a directory in which no daemon runs is no delay.
        if self._masters.on_delay and self._failing_since is not None:
            self._masters.on_delay(time.monotonic() - self._started - held_seconds)

    def unanswered(self, seconds: float, held_seconds: float) -> None:
        """The request was sent so long ago, beyond the time for which it asks to be held."""
        if seconds >= _SLOW_SECONDS and self._masters.on_delay:
            self._masters.on_delay(time.monotonic() - self._started - held_seconds)
        if seconds >= _SILENT_SECONDS:
            self._report(f"{self.endpoint.name} does not answer; still waiting")

    def broke(self, error: BaseException, sent: bool) -> float:
        """The seconds to pause before the next try; raises if there is to be none."""
        if not isinstance(error, OSError):
            raise error
        endpoint, hung_up = self.endpoint, sent and isinstance(error, ConnectionError)
        if hung_up and endpoint in self._wrong_ports:
            return self._next(_WRONG_PORT + ("" if endpoint.tls else ", or else https://"))
        if (
            getattr(error, "verify_code", None) == _NAME_NOT_PERMITTED
            and endpoint.tls_name != MASTER_TLS_NAME
        ):
            # This copy of ca.pem is older than that master's name. Every master of the cluster also has this one.
            endpoint.tls_name = MASTER_TLS_NAME
            return 0
        self._hang_ups[endpoint] = self._hang_ups.get(endpoint, 0) + 1 if hung_up else 0
        if sent and not isinstance(error, NotHttp):
            self._in_doubt.add(endpoint)
        cause = error.strerror or str(error) or "timed out"
        if isinstance(error, FileNotFoundError):
            cause = "no daemon's socket is there"
            if not os.path.isdir(endpoint.directory or ""):
                self._misnamed.add(endpoint)
        elif verify_message := getattr(error, "verify_message", None):
            cause = f"its certificate is refused ({verify_message}); RMGR_CA must be the master's ca.pem"
            self._misnamed.add(endpoint)
        return self._next(cause)

    def suspects(self, endpoint: Endpoint) -> bool:
        """Whether it may be no master's HTTP port. A tunnel to a master that is restarting looks the same."""
        if self._masters.reached or endpoint.directory is not None or endpoint in self._wrong_ports:
            return False
        return self._hang_ups.get(endpoint, 0) >= _SUSPECT_HANG_UPS

    def rule_out(self, endpoint: Endpoint) -> None:
        """For a suspect that completes a TLS handshake: its daemon is alive, and takes no such request."""
        self._wrong_ports.add(endpoint)
        self._in_doubt.discard(endpoint)

    def answered(self, refusal: Refusal | None, headers: Mapping[str, str]) -> float | None:
        """None for a success, and for a 503 or a limit that passes the pause before the next try. Others are raised."""
        self._learn(headers.get("rmgr-masters", ""))
        if refusal is not None and refusal.status == 503:
            self._met_standby |= refusal.code == "not_leader"
            if refusal.code == "store_unavailable":
                self._refusal = refusal
            return self._next(refusal.message)
        self._masters.reached = True
        self._masters.endpoints = sorted(self._masters.endpoints, key=lambda each: each is not self.endpoint)
        if refusal is None:
            return None
        pause = headers.get("retry-after", "")
        if refusal.status != 429 or not pause.isdecimal():
            raise refusal
        # A limit that passes by itself.
        if self._failing_since is None:
            self._failing_since = time.monotonic()
        if time.monotonic() + int(pause) - self._failing_since > self._masters.retry_seconds:
            raise refusal
        self._report(f"{refusal.message}; still trying")
        return int(pause)

    def _learn(self, urls: str) -> None:
        masters = self._masters
        if urls and urls != masters.named and self.endpoint.directory is None:
            masters.named = urls
            known = {each.authority for each in masters.endpoints}
            new = [each for each in other_masters(self.endpoint, urls) if each.authority not in known]
            masters.endpoints = [*masters.endpoints, *new]
            self._round += new

    def _next(self, cause: str) -> float:
        self._causes[self._round.pop(0).name] = cause
        if self._round:
            return 0
        masters, now = self._masters, time.monotonic()
        if self._failing_since is None:
            self._failing_since = now
        waited = now - self._failing_since
        taking_over = self._met_standby and len(masters.endpoints) > 1 and waited < _TAKE_OVER_SECONDS
        expected = masters.expected and not self._misnamed.union(self._wrong_ports).issuperset(
            masters.endpoints
        )
        hopeful = masters.reached or expected or self._in_doubt or self._refusal or taking_over
        if not hopeful or waited >= masters.retry_seconds:
            raise self._refusal or Refusal("no_master", self._explain())
        if waited > 3:
            self._report(f"{self._explain()}; still trying")
        self._round = list(masters.endpoints)
        pause, self._pause = self._pause, min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
        return pause

    def _report(self, text: str) -> None:
        if self._masters.on_outage and not self._reported:
            self._reported = True
            self._masters.on_outage(text)

    def _explain(self) -> str:
        endpoints = self._masters.endpoints
        if len({each.cluster for each in endpoints}) > 1:
            advice = "start `rmgr up`, or set RMGR_DIR or RMGR_URL"
            return f"no master in reach: no daemon runs in {', '.join(self._causes)}; {advice}"
        return "no master in reach: " + "; ".join(f"{name}: {why}" for name, why in self._causes.items())
