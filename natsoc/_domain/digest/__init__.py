"""A digest of an application's code, so that a snapshot or a row is not used by other code."""
