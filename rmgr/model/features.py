"""What an agent can do that one of an earlier release cannot.

An agent ignores the fields that it does not know. So a host reports its features, a job requires those that it
would run wrongly without, and in a rolling upgrade it waits for a host that has them.
"""

from __future__ import annotations

from rmgr.model.records import Launch

# Each with what it lets a host do, as `why` words it.
FEATURES = {
    "trial": "say whether it could start a job",
    "ulimits": "set a job's stack size",
    "group": "give a job another primary group",
    "env_bytes": "pass on variables that are not UTF-8",
}


def required_by(launch: Launch) -> tuple[str, ...]:
    # The other ulimits mostly come from the submitter's login, and a host's hard limits may cut them anyway.
    needed = {
        "ulimits": "stack" in dict(launch.ulimits),
        "group": launch.group,
        "env_bytes": launch.env_bytes,
    }
    return tuple(feature for feature, wanted in needed.items() if wanted)
