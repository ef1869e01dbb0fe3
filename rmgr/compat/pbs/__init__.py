"""Torque and PBS Pro."""
