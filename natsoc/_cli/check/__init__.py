"""`natsoc check`."""
