"""Sends the notices that the core has made."""
