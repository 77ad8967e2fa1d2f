"""natsoc in use, through its public API only."""
