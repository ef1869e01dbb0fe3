from __future__ import annotations

import argparse
import json
import signal

from benchmarks import local, scale
from benchmarks.stack import Figures

BENCHMARKS = {
    run.__name__: run
    for run in (
        local.react,
        local.jobs,
        local.cli,
        local.agent,
        scale.hosts,
        scale.dispatch,
        scale.backlog,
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
    prog="scripts/bench", description="docs/performance.md says what each measures."
)
parser.add_argument("name", choices=BENCHMARKS)
parser.add_argument("--json", action="store_true")
parser.add_argument("--count", type=int, help="hosts; for backlog, pending jobs")
parser.add_argument("--seconds", type=int, help="for mixed")
parser.add_argument("--no-peers", action="store_true")
parser.add_argument("--tiny", action="store_true", help="only to see that it runs")
options = parser.parse_args()
# So that it still cleans up.
signal.signal(signal.SIGTERM, signal.default_int_handler)
measured = BENCHMARKS[options.name](options)
print(json.dumps(measured)) if options.json else show(measured)
