"""The one read path: pages, replay, follow, and the grouping of records into commits."""
