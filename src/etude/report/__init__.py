"""Says what a run is doing, from the records in its folder."""
