"""Runs in the guest: takes shell commands from its second serial port, and answers there."""

import json
import os
import subprocess
import tty

port = os.open("/dev/ttyS1", os.O_RDWR | os.O_NOCTTY)
tty.setraw(port)
with open(port, "rb") as requests, open(os.dup(port), "w", buffering=1) as answers:
    print('\n"up"', file=answers)
    for line in requests:
        done = subprocess.run(
            ["bash", "-ec", json.loads(line)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        print(json.dumps([done.returncode, done.stdout, done.stderr]), file=answers)
