"""PBS's `-l`, in Torque's and Pro's forms."""

from __future__ import annotations

from rmgr.compat import values
from rmgr.compat.submission import SPREAD, Submission
from rmgr.model.errors import invalid, quoted

SHAPES = {"nodes", "select", "procs"}
_UNLIMITED = ("cput", "pcput", "file", "nice")


def _size(text: str) -> int:
    """A word is eight bytes."""
    return values.size(text[:-1] + "b") * 8 if text.lower().endswith("w") else values.size(text)


def read_resources(job: Submission, resources: dict[str, str]) -> None:
    if len(shapes := resources.keys() & SHAPES) > 1:
        raise invalid(f"-l: give only one of {' and '.join(sorted(shapes))}")
    # The job's shape first and its placement last, since each builds on what came before.
    names = sorted(resources, key=lambda name: (name not in shapes, name == "place"))
    job.take(
        [(f"-l {name}", resources[name]) for name in names],
        lambda option, value: _read(job, option[3:], value),
    )
    draft = job.draft
    if draft.cpus_per_task and draft.slots_per_host:
        draft.tasks_per_host, draft.slots_per_host = draft.slots_per_host // draft.cpus_per_task, None


def _read(job: Submission, name: str, value: str) -> None:
    draft = job.draft
    match name:
        case "walltime":
            draft.time = values.clock(value) or None
        case "nodes":
            _nodes(job, value)
        case "select":
            _select(job, value)
        case "procs":
            draft.slots, draft.pe = values.whole(value), SPREAD
        case "ncpus":
            draft.slots = draft.slots or values.whole(value)
            if draft.slots != values.whole(value):
                raise invalid("it does not agree with the CPUs that nodes or select ask for")
        case "mem" | "vmem" | "pmem" | "pvmem":
            slots = (draft.slots or 1) if name.startswith("p") else 1
            draft.mem = max(draft.mem or 0, _size(value) * slots) or None
        case "place":
            _place(job, value)
        case "naccesspolicy" if value.lower() in ("singlejob", "shared"):
            draft.exclusive = value.lower() == "singlejob"
        case "feature":
            job.wishes |= dict.fromkeys(value.split(":"), "")
        case _ if name in _UNLIMITED:
            raise invalid("it cannot be honoured: only walltime and memory are limited")
        case _:
            _of_each_host(job, name, value)


def _of_each_host(job: Submission, name: str, value: str) -> None:
    if name in ("gpus", "ngpus"):
        job.draft.gpus = values.whole(value, 0)
    elif name in ("host", "vnode"):
        job.draft.hosts = [value]
    else:
        job.wishes[name] = value


def _chunks(text: str) -> tuple[list[str], dict[str, str]]:
    """What leads each of the `+` parts, and the settings that they must share."""
    heads, settings = [], []
    for part in text.split("+"):
        items = [item.strip() for item in part.split(":")]
        heads.append("1" if "=" in items[0] else items.pop(0))
        pairs = (item.partition("=") for item in items)
        settings.append({name.lower(): value for name, _, value in pairs})
    if any(other != settings[0] for other in settings):
        raise invalid(f"{quoted(text)} cannot be honoured: all of a job's hosts get the same share")
    return heads, settings[0]


def _nodes(job: Submission, text: str) -> None:
    heads, settings = _chunks(text)
    named = [head for head in heads if not head.isdigit() and "$" not in head]
    if named and len(set(named)) != len(heads):
        raise invalid(f"{quoted(text)} cannot be honoured: name each host once, or give only a number")
    count = len(named) or sum(map(values.whole, heads))
    job.lay_out(count, values.whole(settings.pop("ppn", "1")))
    if named:
        job.draft.hosts = named
    _share(job, count, settings)


def _select(job: Submission, text: str) -> None:
    heads, settings = _chunks(text)
    count, ranks = sum(map(values.whole, heads)), settings.pop("mpiprocs", None)
    cpus = values.whole(settings.pop("ncpus", ranks or "1"))
    if ranks is not None and cpus % values.whole(ranks):
        raise invalid(
            f"mpiprocs={ranks} cannot be honoured with ncpus={cpus}: each rank gets a whole number of CPUs"
        )
    if ranks is not None and cpus > values.whole(ranks):
        job.draft.cpus_per_task = cpus // values.whole(ranks)
    if "ompthreads" in settings:
        job.env["OMP_NUM_THREADS"] = str(values.whole(settings.pop("ompthreads")))
    job.lay_out(count, cpus)
    _share(job, count, settings)
    # Chunks may share a host unless they are scattered, which can be said only of single CPUs.
    if count > 1 and cpus == 1 and not job.draft.gpus:
        job.draft.slots_per_host, job.draft.pe = None, SPREAD


def _share(job: Submission, count: int, settings: dict[str, str]) -> None:
    for name, value in settings.items():
        if name in ("mem", "vmem"):
            job.draft.mem = max(job.draft.mem or 0, _size(value) * count) or None
        else:
            _of_each_host(job, name, value)


def _place(job: Submission, text: str) -> None:
    draft = job.draft
    for word in text.lower().split(":"):
        if word in ("excl", "exclhost"):
            draft.exclusive = True
        elif word in ("scatter", "vscatter"):
            if draft.pe:
                draft.pe, draft.slots_per_host = None, 1
        elif word == "pack":
            if draft.slots and draft.slots_per_host:
                draft.gpus = (draft.gpus or 0) * (draft.slots // draft.slots_per_host) or None
            draft.pe = draft.slots_per_host = None
        elif word not in ("free", "shared"):
            raise invalid(f"{quoted(word)} cannot be honoured: use free, pack, scatter, shared or excl")
