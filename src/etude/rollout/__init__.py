"""From a problem to its judged rollouts."""
