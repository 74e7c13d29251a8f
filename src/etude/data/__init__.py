"""Users' files and the hub: paths, text, rows and their cells."""
