import steps
import submitit

executor = submitit.AutoExecutor("logs")
executor.update_parameters(timeout_min=30, mem_gb=1, slurm_array_parallelism=2)
print([job.result() for job in executor.map_array(steps.square, [2, 3, 4])])
