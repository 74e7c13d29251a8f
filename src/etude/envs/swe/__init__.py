"""Repairing code with tools: the agent, its workspace, and the grading of its patch."""
