"""The wire layer: nats-py, header blocks, the JetStream API and its error codes."""
