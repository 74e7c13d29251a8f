"""Runs untrusted work under limits."""
