"""Submitting a job."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from operator import attrgetter
from posixpath import basename

import msgspec
from msgspec.structs import replace

from rmgr.core.jobs import dependencies, lifecycle, orders, quotas
from rmgr.core.ops import access, admission, projects, saves, shaping
from rmgr.core.ops.access import Caller
from rmgr.core.state.facts import State
from rmgr.core.state.job import Blob, Job
from rmgr.core.state.queues import Queue
from rmgr.model import limits, rows
from rmgr.model.conditions import parse_condition
from rmgr.model.errors import Refusal, invalid, quoted
from rmgr.model.features import required_by
from rmgr.model.fields import Placement, Process, fields_of
from rmgr.model.folders import check_own_folder
from rmgr.model.images import check_image
from rmgr.model.kinds import Rows
from rmgr.model.patterns import check_pattern
from rmgr.model.ranges import ArrayIndices
from rmgr.model.records import ArrayRecord, Choice, JobRecord, Launch, Needs, SnapshotRef
from rmgr.model.requests import JobRequest
from rmgr.model.structs import carried
from rmgr.model.textfile import clean_script
from rmgr.model.units import format_size

_SECRET_ENTRIES = tuple(f"{name}=".encode() for name in limits.SECRET_VARIABLES)
# Linux refuses to pass a longer string to a program.
MAX_STRING_BYTES = 128 * 1024 - 1
_IMPLY_RERUNNABLE = ("retries", "checkpoint", "move_after")
_MOST_ADMITTED = 256
_what_it_needs = attrgetter(*fields_of(Placement), "use")
_encode_sorted = msgspec.msgpack.Encoder(order="sorted").encode


def submit(
    state: State,
    caller: Caller,
    request: JobRequest,
    recalled: dependencies.Recalled | None = None,
    sent: SnapshotRef | None = None,
) -> Job:
    """`recalled` has the finished jobs that the dependency names, and `sent` is the request's snapshot."""
    access.require(caller, "submit jobs", "user")
    orders.require_may_run(state, caller.user)
    queues = admission.find_queues(state, request.queue or state.compiled.cluster.default_queue)
    if request.each:
        request = _with_indices(request, request.each)
    array = _read_array(state, request.array) if request.array is not None else None
    size = array.size if array else 1
    project = projects.choose(state, caller, request.project)
    choices = admission.among(queues, partial(_admit, state, caller, request, project, size))
    queue, needs = state.queues[choices[0].queue], choices[0].needs
    quotas.check_jobs(state, caller.user, 1)
    script = _script(request)
    _check_launch(request, script is not None)
    _check_files(request, needs, sent)
    env = _environment(request.env) if request.env is not None else None
    runs_again = next((name for name in _IMPLY_RERUNNABLE if getattr(request, name)), None)
    if runs_again and request.rerunnable is False:
        raise invalid(f"a job with {runs_again} runs again, so it cannot be marked as not rerunnable")
    condition = None
    if request.depend:
        condition = dependencies.bind(
            state, caller.user, parse_condition(request.depend), size, recalled or {}
        )

    rows_at = len(env or b"")
    if each := request.each:
        env = (env or b"") + rows.pack(each.columns, each.rows, request.command, script is not None)

    env_blob, script_blob = (None if data is None else Blob(data) for data in (env, script))
    rerunnable = queue.config.rerunnable if request.rerunnable is None else request.rerunnable
    launch = _launch(request, env_blob, script_blob, sent)
    if each:
        launch = replace(launch, columns=tuple(each.columns), rows_at=rows_at)
    requires = required_by(needs, launch, request)
    choices = admission.among(choices, partial(_completed, state, launch, requires))
    queue = state.queues[choices[0].queue]
    record = JobRecord(
        number=state.next_number,
        name=request.name or ("script" if script_blob else basename(request.command[0])[:64] or "job"),
        user=caller.user,
        queue=queue.name,
        needs=choices[0].needs,
        launch=launch,
        submitted_at=state.now.wall,
        array=ArrayRecord(request.array or "", array.limit, [0, size]) if array else None,
        pes=choices[0].pes,
        choices=tuple(choices) if len(choices) > 1 else (),
        singleton=request.singleton,
        priority=request.priority,
        # Nobody could give a second attempt the input that the first has read.
        rerunnable=bool(runs_again) or (rerunnable and not (request.attach and request.rerunnable is None)),
        retries=request.retries,
        notes=tuple(request.notes.items()),
        held_by=caller.user if request.hold else None,
        begin=request.begin.timestamp() if request.begin else None,
        depend=request.depend or None,
        condition=condition,
        project=project,
        notify=tuple(request.notify),
        mail_to=tuple(request.mail_to),
    )
    record_size, blobs = quotas.size_of(record), [blob for blob in (env_blob, script_blob) if blob]
    quotas.check_bytes(state, caller.user, record_size, blobs)

    if state.groups.get(caller.user) != caller.groups:
        projects.learn_groups(state, {caller.user: caller.groups})
    state.next_number += 1
    state.effects.records["meta", "next_number"] = state.next_number
    job = Job(record, env_blob and state.intern(env_blob), script_blob and state.intern(script_blob))
    job.size = record_size
    lifecycle.enter(state, job)
    quotas.charge(state, caller.user, record_size, blobs)
    state.save(job)
    saves.retain(state, record)
    state.emit("job.submitted", job.id, f"to queue {queue.name}")
    dependencies.watch(state, job)
    return job


def _admit(
    state: State, caller: Caller, request: JobRequest, project: str | None, jobs: int, queue: Queue
) -> Choice:
    admission.check_entry(queue, caller)
    admission.check_room(state, queue, caller, project, jobs)
    if request.reservation:
        admission.check_reservation(state, queue, caller, project, request.reservation)
    # A workflow sends thousands alike. Without a list of hosts, the verdict rests on the configuration alone.
    admitted = state.compiled.admitted
    key = queue.name, caller.user, caller.groups, project, _encode_sorted(_what_it_needs(request))
    if not request.hosts and key in admitted:
        return admitted[key]
    needs = _needs(state, queue, caller, request)
    choice = Choice(queue.name, needs, admission.check_needs(state, queue, caller, project, needs))
    if not request.hosts:
        if len(admitted) >= _MOST_ADMITTED:
            admitted.clear()
        admitted[key] = choice
    return choice


def _completed(state: State, launch: Launch, requires: tuple[str, ...], choice: Choice) -> Choice:
    admission.check_ending(state.queues[choice.queue], choice.needs, launch)
    return replace(choice, needs=replace(choice.needs, requires=requires)) if requires else choice


def _with_indices(request: JobRequest, each: Rows) -> JobRequest:
    """An element's index is its row's number."""
    rows.check_columns(each.columns)
    rows.check_size(count := len(each.rows), len(each.columns))
    for name in ("name", "cwd", "stdin", "stdout", "stderr", "checkpoint"):
        rows.refuse_columns_in(name, getattr(request, name), each.columns)
    rows.refuse_columns_in("keep", " ".join(request.keep), each.columns)
    if request.array is None or request.array.startswith("%"):
        return replace(request, array=f"1-{count}{request.array or ''}")
    indices = ArrayIndices(request.array)
    if indices.index_at(0) < 1 or indices.index_at(indices.size - 1) > count:
        raise invalid(f"the array's indices choose among the rows, which are numbered from 1 to {count}")
    return request


def _read_array(state: State, text: str) -> ArrayIndices:
    indices, limit = ArrayIndices(text), state.compiled.cluster.max_array_size
    if indices.size > limit:
        raise Refusal(
            "over_limit", f"the array has {indices.size} elements, and cluster.max_array_size is {limit}"
        )
    return indices


def _needs(state: State, queue: Queue, caller: Caller, request: JobRequest) -> Needs:
    default = queue.config.default
    slots = request.slots or (None if request.max_slots else default.slots) or 1
    placement = carried(
        Placement,
        request,
        slots=slots,
        max_slots=None if request.max_slots == slots else request.max_slots,
        pe=request.pe or ("mpi" if request.slots_per_host else None),
        gpus=(default.gpus or 0) if request.gpus is None else request.gpus,
        gpu_model=request.gpu_model or None,
        where=request.where or None,
        reservation=request.reservation or None,
        order=admission.checked_order(state, request.order),
    )
    needs = Needs(
        **placement,
        use=tuple(sorted((name, count) for name, count in request.use.items() if count)),
        hosts=admission.pick_hosts(state, queue, caller.user, request.hosts) if request.hosts else (),
    )
    may_span = queue.config.pes is None or "mpi" in queue.config.pes
    return admission.with_defaults(queue, shaping.shaped(request, needs, may_span))


def _script(request: JobRequest) -> bytes | None:
    if request.script is not None and request.script_base64 is not None:
        raise invalid("give script or script_base64, not both")
    script = request.script_base64 if request.script is None else request.script.encode()
    if script is None:
        return None
    if len(script) > limits.MAX_SCRIPT_BYTES:
        raise Refusal(
            "too_large", f"the script is {len(script)} bytes, and the limit is {limits.MAX_SCRIPT_BYTES}"
        )
    script = clean_script(script)
    if not script.strip():
        raise invalid("the script is empty")
    return script


def check_strings(strings: Sequence[str], what: str, limit: int) -> None:
    joined = "".join(strings)
    if "\0" in joined:
        raise invalid(f"{what} holds a NUL character")
    size = len(joined.encode()) + len(strings)
    if size > limit:
        raise Refusal("too_large", f"{what} is {size} bytes, and the limit is {limit}")
    if size > MAX_STRING_BYTES and any(len(string.encode()) > MAX_STRING_BYTES for string in strings):
        raise Refusal(
            "too_large", f"{what} has a string of over {MAX_STRING_BYTES} bytes, which Linux cannot pass on"
        )


def check_variables(env: Mapping[str, str]) -> None:
    if "" in env or "=" in "".join(env):
        name = next(name for name in env if not name or "=" in name)
        raise invalid(f"{quoted(name)} is not the name of an environment variable")
    check_strings([*env, *env.values()], "the environment", limits.MAX_ENVIRONMENT_BYTES)


def _check_byte_variables(entries: Sequence[bytes]) -> None:
    for entry in entries:
        if entry.find(b"=") < 1:
            raise invalid(f"{quoted(entry)} in env_base64 is not NAME=VALUE")
    # One character for each byte, so that sizes are counted in bytes.
    strings = [entry.decode("ascii", "replace").replace("\ufffd", "?") for entry in entries]
    check_strings(strings, "the environment", limits.MAX_ENVIRONMENT_BYTES)


def _environment(env: Mapping[str, str]) -> bytes:
    check_variables(env)
    if not env.keys().isdisjoint(limits.SECRET_VARIABLES):
        env = {name: value for name, value in env.items() if name not in limits.SECRET_VARIABLES}
    return _encode_sorted(env)


def _check_launch(request: JobRequest, has_script: bool) -> None:
    if not has_script and not (request.command and request.command[0]):
        raise invalid("a job needs a command or a script")
    check_strings(request.command, "the command", limits.MAX_COMMAND_BYTES)
    check_strings(request.programs, "programs", limits.MAX_COMMAND_BYTES)
    if any("/" not in program for program in request.programs):
        raise invalid("each of programs must be a path with a / in it")
    paths = {"stdin": request.stdin, "stdout": request.stdout, "stderr": request.stderr}
    given = [text for text in (request.name, *carried(Process, request).values()) if isinstance(text, str)]
    check_strings(given, "the job's name or one of its paths", limits.MAX_COMMAND_BYTES)
    if request.env_patterns:
        check_variables(request.env_patterns)
    _check_byte_variables(request.env_base64)
    for what, path in paths.items():
        if path == "":
            raise invalid(f"the path of {what} is empty")
    for what, pattern in (*paths.items(), *request.env_patterns.items()):
        if pattern and "%" in pattern:
            check_pattern(pattern, what)
    if request.warn_to and not request.warn:
        raise invalid("warn_to says who gets the signal of `warn`, and the job has none")
    if request.image is not None:
        check_image(request.image)
    if request.cwd is not None and not request.cwd.startswith("/"):
        raise invalid(f"cwd must be an absolute path, not {quoted(request.cwd)}")
    if (request.attach or request.terminal) and request.array is not None:
        raise invalid("an array cannot be attached to; submit it, and read its logs")


def _check_files(request: JobRequest, needs: Needs, sent: SnapshotRef | None) -> None:
    if request.send and not sent:
        raise invalid(
            "`send` needs a `snapshot`: upload the files first, as rmgr submit and the Python client do"
        )
    if sent or request.keep:
        check_strings([*request.send, *request.keep], "send or keep", limits.MAX_COMMAND_BYTES)
        check_own_folder(sent is not None, request.cwd, request.keep, request.checkpoint)
    if sent and needs.scratch and sent.size > needs.scratch:
        sizes = format_size(sent.size), format_size(needs.scratch)
        raise invalid("the files that were sent take {}, and the job's scratch space is {}".format(*sizes))


def _launch(request: JobRequest, env: Blob | None, script: Blob | None, sent: SnapshotRef | None) -> Launch:
    return Launch(
        **carried(
            Process,
            request,
            attach=request.attach or request.terminal is not None,
            send=tuple(request.send),
            keep=tuple(request.keep),
        ),
        command=tuple(request.command),
        snapshot=sent,
        script=script.digest if script else None,
        env=env.digest if env else None,
        env_patterns=tuple(request.env_patterns.items()),
        terminal=(request.terminal.rows, request.terminal.columns) if request.terminal else None,
        ulimits=tuple(sorted(request.ulimits.items())),
        programs=tuple(request.programs),
        env_bytes=tuple(entry for entry in request.env_base64 if not entry.startswith(_SECRET_ENTRIES)),
    )
