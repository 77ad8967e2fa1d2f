"""`natsoc export` and `natsoc import`."""
