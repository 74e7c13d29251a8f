"""`etude eval`: `resolving` decides what is asked, and `running` carries it out."""
