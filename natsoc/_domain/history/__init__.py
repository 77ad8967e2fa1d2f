"""An aggregate's stored events, and its state at the head. Begin at `loading.at_head`."""
