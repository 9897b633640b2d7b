"""Conformance checks for anyone's device plugin or DRA driver. The interface is the command."""
