"""Splitting one direction of a NATS connection into frames."""

from typing import NamedTuple

_WITH_PAYLOAD = {b"PUB", b"HPUB", b"MSG", b"HMSG"}
_TLS_HANDSHAKE = 0x16


class ProtocolFrame(NamedTuple):
    data: bytes
    subject: str | None  # None unless it is a message


class Framer:
    """Takes bytes in pieces of any size. Once TLS begins, they are passed on unsplit."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._opaque = False

    def feed(self, data: bytes) -> list[ProtocolFrame]:
        buffer = self._buffer
        buffer += data
        frames = []
        while buffer:
            frame = self._next()
            if frame is None:
                break
            frames.append(frame)
            del buffer[: len(frame.data)]
        return frames

    def _next(self) -> ProtocolFrame | None:
        buffer = self._buffer
        self._opaque |= buffer[0] == _TLS_HANDSHAKE
        if self._opaque:
            return ProtocolFrame(bytes(buffer), None)
        end = buffer.find(b"\n") + 1
        if not end:
            return None
        line = bytes(buffer[:end])
        words = line.split()
        if len(words) < 3 or words[0].upper() not in _WITH_PAYLOAD or not words[-1].isdigit():
            return ProtocolFrame(line, None)
        end += int(words[-1]) + len(b"\r\n")
        if len(buffer) < end:
            return None
        return ProtocolFrame(bytes(buffer[:end]), words[1].decode(errors="replace"))
