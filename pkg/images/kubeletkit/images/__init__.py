"""Images, for both kinds of node: the host image, those loaded from archives, and pulled ones."""
