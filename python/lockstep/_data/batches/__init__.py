"""A stage of the path from rows to batches."""
