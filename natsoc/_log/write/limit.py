"""The most messages in a batch. An operator can set a lower limit, which only a refusal tells."""

import math

from natsoc._format.commits import MAX_MESSAGES
from natsoc._wire.acks import BATCH_DROPPED, Ack, Inquiry, Verdict, Write, batch_limit


class BatchLimit:
    def __init__(self) -> None:
        self.messages = MAX_MESSAGES
        self._dropped_size = math.inf
        """The size of the smallest batch that the server has dropped, perhaps for its limit."""

    def kind_of_write(self, size: int) -> type[Write]:
        return Inquiry if size >= self._dropped_size else Write

    def learn(self, ack: Ack, size: int) -> None:
        if ack.code == BATCH_DROPPED:
            self._dropped_size = min(self._dropped_size, size)
        elif limit := batch_limit(ack):
            self.messages = limit
            self._dropped_size = limit + 1
        elif ack.verdict is Verdict.STORED:
            self.messages = max(self.messages, size)
            self._dropped_size = math.inf
