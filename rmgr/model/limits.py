"""Stated bounds on what users and agents may send."""

MAX_BODY_BYTES = 8 * 2**20
MAX_SCRIPT_BYTES = 4 * 2**20
MAX_ENVIRONMENT_BYTES = 2**20
MAX_COMMAND_BYTES = 2**20
MAX_CONFIG_BYTES = 4 * 2**20
MAX_NAME_CHARS = 1024
MAX_TEXT_CHARS = 4096
MAX_HOSTS = 100_000
MAX_PAGE = 1000
# A page ends with the item that takes it past this.
MAX_PAGE_BYTES = 4 * 2**20
# Of one user: large bodies that have yet to arrive, and large replies that have yet to be read.
MAX_BYTES_UNDER_WAY = 256 * 2**20
MAX_WAIT_SECONDS = 300
# Of one read of a job's log, and of one piece of a task's input or output.
MAX_CHUNK_BYTES = 256 * 2**10
