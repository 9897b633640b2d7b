"""Plugins and drivers that scenarios run as pods, with `python3 -m`."""
