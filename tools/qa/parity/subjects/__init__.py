"""One file for each subsystem."""
