"""Sagas and timers: projections that write to a log."""
