from pathlib import Path

import parsl
import steps
from parsl.launchers import SrunLauncher
from parsl.providers import SlurmProvider


@parsl.bash_app
def square(number):
    return f"python steps.py {number} > square-{number}.txt"


# It would otherwise ask once a minute.
SlurmProvider.status_polling_interval = 1
provider = SlurmProvider(nodes_per_block=2, max_blocks=1, launcher=SrunLauncher())
executor = parsl.HighThroughputExecutor(address="127.0.0.1", max_workers_per_node=1, provider=provider)
with parsl.load(parsl.Config(executors=[executor], strategy_period=1)):
    for future in [square(3), square(4)]:
        future.result()
print(steps.add(int(Path(f"square-{number}.txt").read_text()) for number in (3, 4)))
