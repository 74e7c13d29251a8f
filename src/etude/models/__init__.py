"""Loading, scoring and saving policies."""
