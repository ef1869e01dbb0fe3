"""Slurm."""

from __future__ import annotations

from rmgr.model.errors import Refusal

# The release whose behaviour these commands follow. Open MPI chooses its options for srun by it.
VERSION = "23.11.0"


class Failure(Refusal):
    """Ends a command with Slurm's own status. Any other refusal exits with 1, and is shown as an `error:`."""

    def __init__(self, message: str, exit_status: int = 1) -> None:
        super().__init__("invalid", message)
        self.exit_status = exit_status
