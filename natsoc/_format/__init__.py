"""What docs/format.md says, as pure functions. Nothing here does I/O."""
