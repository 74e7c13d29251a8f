"""Records, protocols and errors that every other package shares. Nothing here reads or writes a file."""
