import steps
import submitit


class Halves(submitit.helpers.Checkpointable):
    first = None

    def __call__(self):
        job = submitit.JobEnvironment().job_id
        if self.first is None:
            self.first = job
            steps.note("first half")
            steps.hold()
        steps.note("second half")
        return self.first, job


executor = submitit.AutoExecutor("logs")
executor.update_parameters(timeout_min=30)
print(*executor.submit(Halves()).result())
