"""Users' files, the hub and HTTP: paths, text, rows and their cells, and requests to servers."""
