"""Decoding by unmasking, for every diffusion family and sampler."""
