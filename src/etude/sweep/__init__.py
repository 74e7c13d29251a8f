"""`etude sweep`: `grid` reads the cells, and `running` hands each `cell` to a worker process."""
