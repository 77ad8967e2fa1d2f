"""The status line of a reply, such as 503 for no responders."""


def reply_status(block: bytes | None) -> int:
    """The protocol status of a reply, or 0. A reply with `Nats-Sequence` is a stored message."""
    if not block or block[8:9] != b" " or b"\r\nNats-Sequence: " in block:
        return 0
    return int(block[9:12]) if block[9:12].isdigit() else 0
