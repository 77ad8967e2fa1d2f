"""`natsoc purge`."""
