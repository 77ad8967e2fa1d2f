"""`natsoc projections`, `parked`, `skip`, `reset` and `relocate`."""
