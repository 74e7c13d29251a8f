"""Sampling from a model: in this process, on servers, and as a server."""
