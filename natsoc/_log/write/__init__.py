"""The one write path: build, place guards, share a batch, send, settle."""
