"""The log layer: subjects, bytes and guards."""
