"""What an agent acts on: the user's tools and environments, and repositories to repair."""
