"""The notes in which sbatch, srun and salloc keep what a job's request has no field for, as it was written."""

ACCOUNT = "account"
COMMENT = "comment"
CONSTRAINT = "constraint"
# The absolute path of the script, or the command of srun or salloc. Absent for --wrap and a script on stdin.
COMMAND = "command"
DEPENDENCY = "dependency"
EXCLUDE = "exclude"
# GPUs and other resources on each host, from --gres and --gpus-per-node: `gpu:a100:2,fpga:1`.
GRES = "gres"
LICENSES = "licenses"
MAIL_TYPE = "mail_events"
MAIL_USER = "mail_user"
NODELIST = "nodelist"
QOS = "qos"
SUBMIT_HOST = "submit_host"
# `sbatch`, `srun` or `salloc`.
SUBMITTED_BY = "submitted_by"
SUBMIT_LINE = "submit_line"
TIME_MIN = "time_min"
WCKEY = "wckey"
