"""Every route of the HTTP API, as the methods that both clients share."""

from __future__ import annotations

import os
import time
import warnings
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from rmgr.client.files import fetching, sending
from rmgr.client.files.fetching import Fetched
from rmgr.client.forwarding import Forward
from rmgr.client.messages import Call, Reply, path_of
from rmgr.client.steps import Steps, decode, fetch, fetch_all, route, transfer
from rmgr.client.transport import Connection
from rmgr.model import usageviews, views
from rmgr.model.errors import invalid
from rmgr.model.folders import check_own_folder
from rmgr.model.kinds import Audience, Role, Rows, Terminal
from rmgr.model.limits import MAX_WAIT_SECONDS
from rmgr.model.requests import (
    JobChanges,
    JobRequest,
    Matching,
    OwnerChanges,
    ShellRequest,
    TaskControl,
    TaskInput,
    TaskRequest,
)
from rmgr.model.rowfile import read_rows
from rmgr.system.sockets import boot_id

Names = str | Sequence[str]
Stream = Literal["stdout", "stderr"]


class LogChunk(msgspec.Struct):
    data: bytes
    # Where to go on, and the file's size.
    offset: int
    size: int
    # The job had ended before the read.
    finished: bool


def _own(host: str | None) -> str | None:
    return None if host else boot_id()


def _on_hosts(
    action: str, hosts: Names | None, wait: float | None = None, **fields: object
) -> Steps[views.HostsResult]:
    chosen = {"boot_id": boot_id()} if hosts is None else {"hosts": _joined(hosts)}
    return fetch(views.HostsResult, "POST", path_of("hosts", "-", action), chosen | fields, wait=wait)


def _on_job(job: str, action: str, wait: float | None = None, **fields: object) -> Steps[views.Job]:
    return fetch(views.Job, "POST", path_of("jobs", job, action), fields or None, wait=wait)


def _joined(names: Names) -> str:
    return names if isinstance(names, str) else ",".join(names)


def _instant(moment: datetime | None) -> str | None:
    return None if moment is None else moment.astimezone().isoformat()


def _rows(each: Any, command: Sequence[str]) -> Rows | None:
    """From the path of a CSV file, or from mappings that all have the same keys."""
    if each is None or isinstance(each, Rows):
        return each
    if isinstance(each, str | os.PathLike):
        return read_rows(os.fspath(each), list(map(str, command)), warnings.warn)
    rows = list(each)
    for number, row in enumerate(rows, 1):
        if not isinstance(row, Mapping) or row.keys() != rows[0].keys():
            raise invalid(f"row {number} of each is not a mapping with the same keys as the first")
    if not rows:
        raise invalid("each has no rows")
    columns = list(rows[0])
    values = [["" if row[name] is None else str(row[name]) for name in columns] for row in rows]
    return Rows(list(map(str, columns)), values)


def _log_chunk(job: str, stream: Stream, offset: int) -> Steps[LogChunk]:
    reply = yield Call("GET", path_of("jobs", job, "logs"), {"stream": stream, "offset": offset})
    head = reply.headers
    return LogChunk(
        bytes(reply.body), int(head["rmgr-offset"]), int(head["rmgr-size"]), head["rmgr-finished"] == "true"
    )


class HostRoutes:
    @route
    def hosts(
        self,
        hosts: Names | None = None,
        *,
        where: str | None = None,
        status: Names | None = None,
        sort: str | None = None,
    ) -> Steps[list[views.Host]]:
        return fetch_all(
            views.Page[views.Host], "/v1/hosts", hosts=hosts, where=where, status=status, sort=sort
        )

    @route
    def load(
        self,
        hosts: Names | None = None,
        *,
        where: str | None = None,
        status: Names | None = None,
        sort: str | None = None,
    ) -> Steps[list[views.HostLoad]]:
        return fetch_all(
            views.Page[views.HostLoad], "/v1/load", hosts=hosts, where=where, status=status, sort=sort
        )

    @route
    def host(self, name: str, *, wait: float | None = None) -> Steps[views.Host]:
        """With `wait`, the reply is held until the host has no jobs."""
        return fetch(views.Host, "GET", path_of("hosts", name), wait=wait)

    @route
    def history(self, host: str, indices: Names | None = None) -> Steps[views.HostHistory]:
        """The last hour of load, with the spans in which jobs there were suspended."""
        return fetch(views.HostHistory, "GET", path_of("hosts", host, "history"), indices=indices)

    @route
    def query(self, host: str, names: Names) -> Steps[list[views.Answer]]:
        return fetch_all(views.Page[views.Answer], path_of("hosts", host, "query"), names=names)

    @route
    def lock(
        self,
        hosts: Names | None = None,
        *,
        reason: str | None = None,
        seconds: float | None = None,
        hard: bool = False,
        evict: bool = False,
        kill: bool = False,
        wait: float | None = None,
    ) -> Steps[views.HostsResult]:
        """With no hosts, this machine. The jobs are suspended unless the result has `unconfirmed` hosts."""
        return _on_hosts(
            "lock", hosts, wait, reason=reason, seconds=seconds, hard=hard, evict=evict, kill=kill
        )

    @route
    def unlock(self, hosts: Names | None = None, *, all: bool = False) -> Steps[views.HostsResult]:
        return _on_hosts("unlock", hosts, all=all)

    @route
    def owner(self, host: str | None = None) -> Steps[views.Owner]:
        """With no host, this machine."""
        return fetch(views.Owner, "GET", path_of("hosts", host or "-", "owner"), boot_id=_own(host))

    @route
    def set_owner_rules(self, changes: OwnerChanges, host: str | None = None) -> Steps[views.Host]:
        return fetch(views.Host, "PATCH", path_of("hosts", host or "-", "owner"), changes, boot_id=_own(host))

    @route
    def reset_owner_rules(self, host: str | None = None, *, all: bool = False) -> Steps[views.Host]:
        path = path_of("hosts", host or "-", "owner")
        return fetch(views.Host, "DELETE", path, boot_id=_own(host), all=all or None)

    @route
    def close_hosts(self, hosts: Names, *, reason: str | None = None) -> Steps[views.HostsResult]:
        return _on_hosts("close", hosts, reason=reason)

    @route
    def open_hosts(self, hosts: Names) -> Steps[views.HostsResult]:
        return _on_hosts("open", hosts)

    @route
    def remove_hosts(self, hosts: Names) -> Steps[views.HostsResult]:
        return _on_hosts("remove", hosts)

    @route
    def modes(self) -> Steps[list[views.Mode]]:
        return fetch_all(views.Page[views.Mode], "/v1/modes")

    @route
    def revoke_mode(self, host: str, mode: str, *, wait: float | None = None) -> Steps[views.Mode]:
        return fetch(views.Mode, "POST", path_of("hosts", host, "modes", mode, "revoke"), wait=wait)


class JobRoutes:
    @route
    def submit(self, request: JobRequest, *, key: str | None = None) -> Steps[views.Job]:
        """A `key` of your own makes a repeat safe even from another process. What `send` names is uploaded first."""
        request = replace(request, each=_rows(request.each, request.command))
        # A field may have been set since the request was made.
        request.__post_init__()

        def call(snapshot: str | None) -> Call:
            return Call(
                "POST", "/v1/jobs", body=msgspec.json.encode(replace(request, snapshot=snapshot)), key=key
            )

        def with_files(connection: Connection) -> Reply:
            check_own_folder(True, request.cwd, request.keep, request.checkpoint)
            return sending.send(
                connection, request.send, os.getcwd(), lambda digest: connection.send(call(digest))
            )

        if request.send and not request.snapshot:
            reply = yield from transfer(with_files)
        else:
            reply = yield call(request.snapshot)
        return decode(reply.body, views.Job)

    @route
    def files(self, job: str) -> Steps[views.JobFiles]:
        """What was sent with the job, and what has been saved from it."""
        return fetch(views.JobFiles, "GET", path_of("jobs", job, "files"))

    @route
    def fetch(
        self, job: str, to: str | os.PathLike[str] = ".", *, overwrite: bool = False, checkpoint: bool = False
    ) -> Steps[Fetched]:
        """Writes what the job kept. A file that differs is left as it is, and listed in the result's `in_the_way`."""
        return transfer(
            lambda connection: fetching.fetch(connection, job, os.fspath(to), overwrite, checkpoint)
        )

    @route
    def kept_files(self, job: str) -> Steps[list[views.KeptFile]]:
        return fetch_all(views.Page[views.KeptFile], path_of("jobs", job, "kept"))

    @route
    def read_kept(self, job: str, file_id: str) -> Steps[bytes]:
        """One of `kept_files`, in memory. `fetch` is for large ones."""
        reply = yield Call("GET", path_of("jobs", job, "kept", file_id))
        return bytes(reply.body)

    @route
    def remove_files(self, job: str) -> Steps[views.JobFiles]:
        return fetch(views.JobFiles, "DELETE", path_of("jobs", job, "files"))

    @route
    def stored_files(self) -> Steps[views.StoredFiles]:
        return fetch(views.StoredFiles, "GET", "/v1/files")

    @route
    def jobs(
        self,
        *,
        user: str | None = None,
        queue: str | None = None,
        state: Names | None = None,
        name: str | None = None,
        host: str | None = None,
        all: bool = False,
        since: datetime | None = None,
        elements: bool = False,
        by_element: bool = False,
        array: str | None = None,
        project: str | None = None,
    ) -> Steps[list[views.Job]]:
        filters = {"user": user, "queue": queue, "state": state, "name": name, "host": host, "array": array}
        return fetch_all(
            views.Page[views.Job],
            "/v1/jobs",
            **filters,
            project=project,
            all=all or None,
            since=_instant(since),
            elements=elements or None,
            by_element=by_element or None,
        )

    @route
    def job(self, job: str) -> Steps[views.Job]:
        return fetch(views.Job, "GET", path_of("jobs", job))

    @route
    def wait(
        self, job: str, *, timeout: float | None = None, until: Literal["finished", "started"] = "finished"
    ) -> Steps[views.Job]:
        """The job once it has finished or started. Raises TimeoutError after `timeout` seconds."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while True:
            hold = max(0, min(deadline - time.monotonic(), MAX_WAIT_SECONDS))
            found = yield from fetch(views.Job, "GET", path_of("jobs", job), wait=hold, until=until)
            if found.finished or (until == "started" and found.state != "pending"):
                return found
            if time.monotonic() >= deadline:
                raise TimeoutError(f"job {job} is still {found.state}")

    @route
    def stats(self, job: str, *, attempt: int | None = None) -> Steps[usageviews.Stats]:
        """What it asked for and used. `attempt` says whose use over time to give; the default is the last."""
        return fetch(usageviews.Stats, "GET", path_of("jobs", job, "stats"), attempt=attempt)

    @route
    def why(self, job: str) -> Steps[views.Why]:
        return fetch(views.Why, "GET", path_of("jobs", job, "why"))

    @route
    def logs(self, job: str, *, stream: Stream = "stdout") -> Steps[bytes]:
        """All that the job has written so far."""
        chunk = yield from _log_chunk(job, stream, 0)
        pieces, size = [chunk.data], chunk.size
        while chunk.data and chunk.offset < size:
            chunk = yield from _log_chunk(job, stream, chunk.offset)
            pieces.append(chunk.data)
        return b"".join(pieces)

    @route
    def log_chunk(self, job: str, offset: int = 0, *, stream: Stream = "stdout") -> Steps[LogChunk]:
        return _log_chunk(job, stream, offset)

    @route
    def environment(self, job: str) -> Steps[views.Environment]:
        return fetch(views.Environment, "GET", path_of("jobs", job, "environment"))

    @route
    def modify(self, job: str, changes: JobChanges) -> Steps[views.Job]:
        return fetch(views.Job, "PATCH", path_of("jobs", job), changes)

    @route
    def kill(
        self, job: str, *, signal: int | None = None, to: Audience | None = None, wait: float | None = None
    ) -> Steps[views.Job]:
        return _on_job(job, "kill", wait, signal=signal, to=to)

    @route
    def requeue_self(self, job: str) -> Steps[views.Job]:
        """From inside the job, which then gets SIGTERM and runs again however it exits."""
        return _on_job(job, "requeue-self")

    @route
    def suspend(self, job: str, *, wait: float | None = None) -> Steps[views.Job]:
        return _on_job(job, "suspend", wait)

    @route
    def resume(self, job: str, *, wait: float | None = None) -> Steps[views.Job]:
        return _on_job(job, "resume", wait)

    @route
    def hold(self, job: str) -> Steps[views.Job]:
        return _on_job(job, "hold")

    @route
    def release(self, job: str) -> Steps[views.Job]:
        return _on_job(job, "release")

    @route
    def kill_jobs(self, matching: Matching, *, signal: int | None = None) -> Steps[views.Matched]:
        return fetch(
            views.Matched, "POST", path_of("jobs", "-", "kill"), {"matching": matching, "signal": signal}
        )

    @route
    def hold_jobs(self, matching: Matching) -> Steps[views.Matched]:
        return fetch(views.Matched, "POST", path_of("jobs", "-", "hold"), {"matching": matching})

    @route
    def release_jobs(self, matching: Matching) -> Steps[views.Matched]:
        return fetch(views.Matched, "POST", path_of("jobs", "-", "release"), {"matching": matching})

    @route
    def requeue(
        self,
        job: str,
        *,
        failed: bool = False,
        ignore_dependency: bool = False,
        from_start: bool = False,
        changes: JobChanges | None = None,
    ) -> Steps[views.Job]:
        """It is refused if it would repeat nothing."""
        how = {"failed": failed, "ignore_dependency": ignore_dependency, "from_start": from_start or None}
        return _on_job(job, "requeue", None, **how, changes=changes)

    @route
    def requeue_jobs(
        self,
        jobs: list[str] | Matching,
        *,
        failed: bool = False,
        ignore_dependency: bool = False,
        from_start: bool = False,
        changes: JobChanges | None = None,
    ) -> Steps[views.Requeued]:
        """In the order of their dependencies."""
        how = {"failed": failed, "ignore_dependency": ignore_dependency, "from_start": from_start or None}
        request = {"matching" if isinstance(jobs, Matching) else "jobs": jobs, **how, "changes": changes}
        return fetch(views.Requeued, "POST", path_of("jobs", "-", "requeue"), request)

    @route
    def start_urgent(self, job: str, *, host: str | None = None) -> Steps[views.Job]:
        return _on_job(job, "start", urgent=True, host=host)

    @route
    def start_task(self, job: str, request: TaskRequest) -> Steps[views.Task]:
        return fetch(views.Task, "POST", path_of("jobs", job, "tasks"), request)

    @route
    def start_shell(self, job: str, request: ShellRequest) -> Steps[views.Task]:
        """A task that takes no slot, and may have a terminal."""
        return fetch(views.Task, "POST", path_of("jobs", job, "shells"), request)

    @route
    def forward(self, job: str, port: int, local: int = 0, *, host: str | None = None) -> Steps[Forward]:
        """Listens on this machine's loopback, on `local` or else on any free port, until the result is closed."""
        return transfer(lambda connection: Forward(connection, job, port, local, host))

    @route
    def task_output(
        self, job: str, task: str, after: int = 0, *, wait: float | None = None
    ) -> Steps[views.TaskOutput]:
        path = path_of("jobs", job, "tasks", task, "output")
        return fetch(views.TaskOutput, "GET", path, after=after, wait=wait)

    @route
    def task_input(
        self,
        job: str,
        task: str,
        sequence: int,
        data: bytes = b"",
        *,
        eof: bool = False,
        wait: float | None = None,
    ) -> Steps[views.InputTaken]:
        path = path_of("jobs", job, "tasks", task, "input")
        return fetch(views.InputTaken, "POST", path, TaskInput(sequence, data, eof), wait=wait)

    @route
    def control_task(
        self, job: str, task: str, *, signal: int | None = None, terminal: Terminal | None = None
    ) -> Steps[views.Task]:
        path = path_of("jobs", job, "tasks", task, "control")
        return fetch(views.Task, "POST", path, TaskControl(signal, terminal))

    @route
    def attempts(
        self,
        *,
        job: str | None = None,
        user: str | None = None,
        project: str | None = None,
        queue: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> Steps[list[usageviews.Attempt]]:
        period = {"since": _instant(since), "until": _instant(until)}
        return fetch_all(
            views.Page[usageviews.Attempt],
            "/v1/attempts",
            job=job,
            project=project,
            user=user,
            queue=queue,
            **period,
        )

    @route
    def usage(
        self,
        by: Names = "user",
        *,
        user: str | None = None,
        project: str | None = None,
        queue: str | None = None,
        host: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> Steps[list[usageviews.Usage]]:
        period = {"since": _instant(since), "until": _instant(until)}
        return fetch_all(
            views.Page[usageviews.Usage],
            "/v1/usage",
            by=by,
            project=project,
            user=user,
            queue=queue,
            host=host,
            **period,
        )


class SiteRoutes:
    @route
    def cluster(self) -> Steps[views.Cluster]:
        return fetch(views.Cluster, "GET", "/v1/cluster")

    @route
    def check_health(self) -> Steps[None]:
        """Returns if a master serves, and raises if none does."""
        yield Call("GET", "/healthz")

    @route
    def last_event_id(self) -> Steps[str]:
        """Take it before reading some state, and `events(after=...)` misses no change to that state."""
        page = yield from fetch(views.Page[views.Queue], "GET", "/v1/queues", limit=1)
        return page.event_id

    @route
    def dashboard_link(self) -> Steps[views.DashboardLink]:
        return fetch(views.DashboardLink, "POST", "/v1/dashboard/links")

    @route
    def dashboard_sessions(self) -> Steps[list[views.SignIn]]:
        return fetch_all(views.Page[views.SignIn], "/v1/dashboard/sessions")

    @route
    def revoke_dashboard_session(self, session_id: str) -> Steps[views.SignIn]:
        return fetch(views.SignIn, "DELETE", path_of("dashboard", "sessions", session_id))

    @route
    def queues(self) -> Steps[list[views.Queue]]:
        return fetch_all(views.Page[views.Queue], "/v1/queues")

    @route
    def queue(self, name: str) -> Steps[views.Queue]:
        return fetch(views.Queue, "GET", path_of("queues", name))

    @route
    def change_queue(
        self, name: str, *, enabled: bool | None = None, paused: bool | None = None
    ) -> Steps[views.Queue]:
        return fetch(views.Queue, "PATCH", path_of("queues", name), {"enabled": enabled, "paused": paused})

    @route
    def pes(self) -> Steps[list[views.Pe]]:
        return fetch_all(views.Page[views.Pe], "/v1/pes")

    @route
    def tokens(self) -> Steps[list[views.Token]]:
        return fetch_all(views.Page[views.Token], "/v1/tokens")

    @route
    def create_token(
        self, user: str, role: Role = "user", *, seconds: float | None = None
    ) -> Steps[views.Token]:
        return fetch(views.Token, "POST", "/v1/tokens", {"user": user, "role": role, "seconds": seconds})

    @route
    def create_join_token(
        self, *, seconds: float | None = None, host: str | None = None, replace: bool = False
    ) -> Steps[views.Token]:
        body = {"seconds": seconds, "host": host, "replace": replace}
        return fetch(views.Token, "POST", "/v1/join-tokens", body)

    @route
    def revoke_token(self, token_id: str) -> Steps[views.Token]:
        return fetch(views.Token, "DELETE", path_of("tokens", token_id))

    @route
    def notices(self) -> Steps[list[views.Destination]]:
        return fetch_all(views.Page[views.Destination], "/v1/notices")

    @route
    def test_notices(self, user: str | None = None) -> Steps[views.NoticeTests]:
        return fetch(views.NoticeTests, "POST", "/v1/notices/test", {"user": user})

    @route
    def config(self) -> Steps[views.Configuration]:
        return fetch(views.Configuration, "GET", "/v1/config")

    @route
    def reload_config(self) -> Steps[views.Configuration]:
        return fetch(views.Configuration, "POST", "/v1/config/reload")
