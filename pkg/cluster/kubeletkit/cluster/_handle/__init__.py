"""Runs in the caller's process: checks a request, and starts, asks and ends the supervisor."""
