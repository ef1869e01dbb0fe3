"""The keeper: the parent of every job, which outlives the agent. It imports only the standard library.

The agent and the keeper exchange lines of JSON, some with descriptors attached. No upgrade restarts a
keeper that has jobs, so a line's fields may be added to but never changed.

    to the keeper    spawn, fail, probe, read_log, lease, deadline, keep, hold, close_input, release, forget
    from the keeper  all that it remembers, then hello; and from then on each event as it happens

An event names an attempt and one of its processes. It is appended to the attempt's journal before the
agent hears of it, and `forking` is appended before the fork, so a process that no journal mentions was
never started. What the disk refuses, the keeper holds until it is taken.

    forking, forked, running | failed, exited
    `orphaned` when a lease has run out, and `overdue` when the keeper has enforced a time limit

While jobs come in quick succession, a forker makes their first processes on the keeper's behalf. If it dies
before it has answered, the event is `unshepherded`: a process may exist whose end nobody will tell of.

With no cgroup, a shepherd stands between the keeper and each process, as the subreaper that keeps all
of its descendants in reach. It adds `shepherded` and `emptied`, and its own end is `unshepherded`.

Above the keeper is the supervisor, which adds `exited` for the children of a keeper that has died. Two events are only
in the journal, for such a case: `born`, in which a process gives its own id, and `deadline`.
"""
