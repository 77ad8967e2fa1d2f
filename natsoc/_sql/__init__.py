"""Checkpoints and read models in SQL. `natsoc.sql` has the public names."""
