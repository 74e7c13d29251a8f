"""Runs inside the sandbox, beside the candidate's code, so it imports nothing from the rest of etude."""
