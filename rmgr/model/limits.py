"""Stated bounds on what users and agents may send. The command line imports this, so it imports nothing."""

MAX_BODY_BYTES = 8 * 2**20
MAX_SCRIPT_BYTES = 4 * 2**20
MAX_DIRECTIVES = 1000
MAX_DIRECTIVE_BYTES = 2**16
MAX_ENVIRONMENT_BYTES = 2**20
MAX_COMMAND_BYTES = 2**20
MAX_CONFIG_BYTES = 4 * 2**20
MAX_NAME_CHARS = 1024
MAX_TEXT_CHARS = 4096
# Of `--each`. All rows are counted as JSON, and leave room in a request for its environment.
MAX_ROWS, MAX_COLUMNS, MAX_CELLS = 250_000, 200, 1_000_000
MAX_ROW_BYTES, MAX_ROWS_BYTES = 2**16, 7 * 2**20
MAX_BRACES = 1000
MAX_HOSTS = 100_000
# The upper end of an open slot range such as `4-`, and a parallel environment's default size.
OPEN_SLOTS = 9_999_999
MAX_PAGE = 1000
# A page ends with the item that takes it past this.
MAX_PAGE_BYTES = 4 * 2**20
# Of one user: large bodies that have yet to arrive, and large replies that have yet to be read.
MAX_BYTES_UNDER_WAY = 256 * 2**20
MAX_WAIT_SECONDS = 300
# Of one read of a job's log, and of one piece of a task's input.
MAX_CHUNK_BYTES = 256 * 2**10
# Of each of the two streams in one piece of a task's output.
MAX_OUTPUT_BYTES = 2 * 2**20
# Of one task's output.
MAX_PIECES_UNDER_WAY = 3
# These hold credentials, so they are never stored with a job or given to a probe.
SECRET_VARIABLES = ("RMGR_TOKEN", "RMGR_JOIN")
# That one job's mail goes to.
MAX_ADDRESSES = 8
# The queues that one job may name.
MAX_CHOICES = 16
MAX_STEP_TASKS = 4096
