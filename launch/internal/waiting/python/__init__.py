"""The observer, which runs in each rank. It needs only the standard library."""
