"""Resize running pods."""
