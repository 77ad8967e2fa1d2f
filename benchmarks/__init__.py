"""natsoc against hand-written code for other clients. See docs/performance.md for the method."""
