"""What the steps of these workflows do, so that tests/compat/slurm_workflows.py can follow them."""

import os
import sys
import time


def note(name):
    with open("runs", "a") as runs:
        runs.write(f"{name}\n")


def hold():
    """Runs until the test lets it go, as the loop of a lab's Counter does."""
    while not os.path.exists("count.stop"):
        with open("count", "a") as count:
            count.write("\n")
        time.sleep(0.05)


def square(number):
    note(f"square {number}")
    hold()
    return number**2


def add(numbers):
    note("add")
    return sum(numbers)


if __name__ == "__main__":
    print(square(int(sys.argv[1])))
