import steps
from dask_jobqueue import SLURMCluster
from distributed import Client

cluster = SLURMCluster(
    cores=1,
    memory="1GB",
    log_directory="logs",
    local_directory=".",
    death_timeout=180,
    scheduler_options={"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"},
    worker_extra_args=["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"],
)
with cluster, Client(cluster) as client:
    cluster.scale(jobs=2)
    client.wait_for_workers(2)
    workers = client.nthreads()
    squares = [client.submit(steps.square, n, workers=it) for n, it in zip((3, 4), workers, strict=True)]
    print(client.submit(steps.add, squares).result())
