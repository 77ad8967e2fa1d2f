"""`natsoc read`."""
