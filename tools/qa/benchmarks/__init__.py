"""`//tools:bench`: each figure is measured beside its reference, in the same run."""
