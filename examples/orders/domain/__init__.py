"""The rules of the business, with no I/O.

Each aggregate is its events, a state, `evolve` to fold the events into the state, and decisions
that look at a state and return new events or raise `Refused`.
"""
