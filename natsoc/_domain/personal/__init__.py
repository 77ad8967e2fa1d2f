"""Marked fields, from an event to its ciphertext and back. The keys are in `_privacy`."""
