"""Finds scenarios with pytest, runs them on one event loop, and reports."""
