"""The image store, for both kinds of node: the host image, and those loaded from archives."""
