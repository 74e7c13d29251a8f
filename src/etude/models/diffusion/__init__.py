"""Masked-diffusion language models: one decoder for every family."""
