"""Torque and PBS Pro."""

# What follows the number in a job's id.
SERVER = "rmgr"
