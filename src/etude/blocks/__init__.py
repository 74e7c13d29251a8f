"""How a diffusion model cuts its answer into blocks."""
