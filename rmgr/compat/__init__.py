"""Translations from Slurm, LSF, Grid Engine and PBS. The rest of rmgr knows no dialect."""
