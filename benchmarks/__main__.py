from __future__ import annotations

import argparse
import json
import signal

from benchmarks import earlier, files, history, listing, local, owner, scale, streams
from benchmarks.stack import Figures

BENCHMARKS = {
    run.__name__: run
    for run in (
        local.react,
        local.jobs,
        local.cli,
        listing.slurm,
        streams.streams,
        local.agent,
        owner.owner,
        files.files,
        scale.hosts,
        scale.bulk,
        scale.dispatch,
        scale.backlog,
        scale.distinct,
        history.history,
        scale.mixed,
    )
}


def show(figures: Figures, indent: str = "") -> None:
    for name, value in figures.items():
        if not isinstance(value, dict):
            print(f"{indent}{name}: {value}")
        elif any(isinstance(inner, dict | str) for inner in value.values()):
            print(f"{indent}{name}:")
            show(value, indent + "  ")
        elif value:
            print(f"{indent}{name}: " + ", ".join(f"{key} {inner}" for key, inner in value.items()))


parser = argparse.ArgumentParser(
    prog="scripts/bench",
    description="\n".join(f"{name:9} {run.__doc__}" for name, run in BENCHMARKS.items()),
    epilog="docs/reference/performance.md has the methods, the targets and the last figures.",
    formatter_class=argparse.RawDescriptionHelpFormatter,
)
parser.add_argument("name", choices=BENCHMARKS)
parser.add_argument("--json", action="store_true", help="print the figures as one JSON object")
parser.add_argument(
    "--count",
    type=int,
    help="how many simulated hosts; for backlog, distinct, history and slurm, how many jobs",
)
parser.add_argument("--seconds", type=int, help="how long mixed runs")
parser.add_argument("--against", metavar="COMMIT", help="run it on that commit too, such as the last release")
parser.add_argument("--no-peers", action="store_true", help="leave out Slurm, Grid Engine and HyperQueue")
parser.add_argument("--installed", action="store_true", help="for owner: use this machine's one-host cluster")
parser.add_argument("--tiny", action="store_true", help="only see that it runs; the figures mean nothing")
options = parser.parse_args()
# So that it still cleans up.
signal.signal(signal.SIGTERM, signal.default_int_handler)
measured = BENCHMARKS[options.name](options)
if options.against:
    measured[options.against] = earlier.measure_commit(options.against, options)
if options.json:
    print(json.dumps(measured))
else:
    print(BENCHMARKS[options.name].__doc__)
    show(measured)
