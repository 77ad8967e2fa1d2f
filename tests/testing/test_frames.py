from hypothesis import given, settings
from hypothesis import strategies as st

from natsoc.testing._frames import Framer, ProtocolFrame


def message(verb, payload):
    return ProtocolFrame(b"%s a.b 1 %d\r\n%s\r\n" % (verb, len(payload), payload), "a.b")


frames = st.one_of(
    st.sampled_from(
        [ProtocolFrame(line, None) for line in (b"PING\r\n", b"SUB a 1\r\n", b"INFO {}\r\n")]
    ),
    st.builds(
        message,
        st.sampled_from([b"PUB", b"HPUB", b"MSG", b"HMSG", b"pub"]),
        st.binary() | st.just(b"\r\nPUB a 3\r\n"),
    ),
)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(frames), st.integers(1, 50))
def test_frames_come_out_whole_however_the_bytes_are_split(sent, size):
    data = b"".join(frame.data for frame in sent)
    framer = Framer()
    pieces = [data[start : start + size] for start in range(0, len(data), size)]
    assert [frame for piece in pieces for frame in framer.feed(piece)] == sent


def test_bytes_after_a_tls_handshake_pass_at_once():
    framer = Framer()
    assert framer.feed(b"\x16\x03") == [ProtocolFrame(b"\x16\x03", None)]
    assert framer.feed(b"PUB a 5\r\n") == [ProtocolFrame(b"PUB a 5\r\n", None)]
