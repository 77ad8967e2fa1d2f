"""A tour of natsoc on a real server. Run it with `make demo`."""
