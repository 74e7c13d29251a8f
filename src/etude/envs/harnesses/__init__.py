"""Agents that others wrote, run as they are: a function in the trainer's process, or a command in a sandbox."""
