"""Turns a problem into a judged rollout."""
