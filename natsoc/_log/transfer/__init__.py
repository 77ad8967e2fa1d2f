"""Bulk loading and copying, on the builder of the write path."""
