"""A pod's volumes. Each kind is a class in `plugins`, with a row in `VOLUME_PLUGINS`."""
