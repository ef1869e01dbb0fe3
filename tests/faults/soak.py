"""Runs the fault simulator over many seeds."""

import argparse
import logging
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from tests.faults.world import simulate


def tally(seed):
    # The masters' warnings about the faults would bury the result.
    logging.disable(logging.WARNING)
    world = simulate(seed)
    return world.faults + Counter(jobs=len(world.history))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="scripts/soak", description=__doc__)
    parser.add_argument("--first", type=int, default=1000, help="the first seed (default 1000)")
    parser.add_argument("--seeds", type=int, default=3000, help="how many (default 3000)")
    arguments = parser.parse_args()
    with ProcessPoolExecutor() as pool:
        totals = sum(pool.map(tally, range(arguments.first, arguments.first + arguments.seeds)), Counter())
    print(
        f"{arguments.seeds} seeds kept every promise:",
        ", ".join(f"{n} {what}" for what, n in totals.most_common()),
    )
