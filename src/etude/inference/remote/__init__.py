"""Sampling over HTTP, by vLLM's routes: the trainer's side, and the server that `etude serve` runs."""
