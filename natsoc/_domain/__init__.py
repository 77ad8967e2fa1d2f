"""The domain layer: typed events and aggregates."""
