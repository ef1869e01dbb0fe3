"""What an agent can do that one of an earlier release cannot.

An agent ignores the fields that it does not know. So a host reports its features, a job requires those that it
would run wrongly without, and in a rolling upgrade it waits for a host that has them.
"""

from __future__ import annotations

from msgspec import Struct

from rmgr.model.fields import Content, Group, JobFields, Placement, Process, fields_of
from rmgr.model.records import Launch, Needs

# Each with what it lets a host do, as `why` words it.
FEATURES = {
    "trial": "say whether it could start a job",
    "ulimits": "set a job's stack size",
    "group": "give a job another primary group",
    "env_bytes": "pass on variables that are not UTF-8",
    "cards": "say which model and how much memory each GPU has",
    "scratch": "book and limit a job's scratch space",
    "reserve": "keep a reserve of memory from jobs",
    "files": "run a job with files that were sent",
    "warn": "warn a job before it is ended",
    "owner_rules": "keep the rules of the host's owners",
    "inside": "open a shell or a port inside a job",
    "steps": "run a step, or signal only a job's script or its tasks",
    "image": "run a job in a container",
    "stats": "say what a job has used over time",
}


def declared(group: type[Group], holder: type[Struct] | None = None) -> list[tuple[str, object, str]]:
    """Returns the name, the default and the feature of each field that requires one.

    The struct that holds the group may have another default for a field, as `Needs` has for `gpus`.
    """
    held = dict(zip(holder.__struct_fields__[::-1], holder.__struct_defaults__[::-1])) if holder else {}  # noqa: B905
    found = []
    for name, field in fields_of(group).items():
        if field.requires is None:
            continue
        if field.requires not in FEATURES:
            raise TypeError(f"{name} requires {field.requires!r}, which is not in FEATURES")
        if not any(name in fields_of(each) for each in (Placement, Process, Content)):
            raise TypeError(f"{name} cannot require a feature, because no agent is given its group")
        found.append((name, held.get(name, field.default), field.requires))
    return found


# This checks every declaration.
declared(JobFields)
_OF_NEEDS, _OF_LAUNCH, _OF_CONTENT = declared(Placement, Needs), declared(Process, Launch), declared(Content)


def asked_of(source: object, fields: list[tuple[str, object, str]]) -> set[str]:
    """Returns the features of those of the fields that do not have their default in `source`."""
    return {
        feature
        for name, default, feature in fields
        # A request has a list where the declaration has a tuple.
        if (value := getattr(source, name)) != default and not (value == [] and default == ())
    }


def required_by(needs: Needs, launch: Launch, request: Content | None = None) -> tuple[str, ...]:
    """Returns the features that a job requires.

    A job that is changed has no `request` any more. Its content cannot change, so it keeps what that required.
    """
    required = asked_of(needs, _OF_NEEDS) | asked_of(launch, _OF_LAUNCH)
    if request is None:
        required.update(feature for _, _, feature in _OF_CONTENT if feature in needs.requires)
    else:
        required |= asked_of(request, _OF_CONTENT)
    # The other ulimits mostly come from the submitter's login, and a host's hard limits may cut them anyway.
    if "stack" in dict(launch.ulimits):
        required.add("ulimits")
    return tuple(sorted(required, key=list(FEATURES).index)) if required else ()
