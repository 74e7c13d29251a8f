"""Getting repair tasks ready: from R2E-Gym, or from a repository's history."""
