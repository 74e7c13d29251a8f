"""Records, protocols, settings and errors that every other package shares. Free of torch."""
