"""An aggregate's stored events, and its state at the head: `states.States.at_head`."""
