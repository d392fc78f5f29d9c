"""An H.264 camera on loopback. Its SDP has no parameter sets: they arrive in the stream, before each keyframe."""

import itertools
import re
import socketserver
import struct
import threading
import time
from contextlib import contextmanager, suppress
from fractions import Fraction

import av
import numpy as np

FRAME_RATE, KEYFRAME_INTERVAL, FRAME_SIZE = 30, 15, (64, 48)
SDP = "v=0\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\na=fmtp:96 packetization-mode=1\r\na=control:track1\r\n"


def encode_frames():
    """Return each frame's NAL units, for two keyframe intervals."""
    encoder = av.CodecContext.create("libx264", "w")
    encoder.width, encoder.height = FRAME_SIZE
    encoder.pix_fmt, encoder.time_base = "yuv420p", Fraction(1, FRAME_RATE)
    encoder.options = {"tune": "zerolatency", "x264-params": f"keyint={KEYFRAME_INTERVAL}:scenecut=0:threads=1"}
    packets = []
    for index in range(2 * KEYFRAME_INTERVAL):
        frame = av.VideoFrame.from_ndarray(np.full((*FRAME_SIZE[::-1], 3), 8 * index, np.uint8), "rgb24")
        frame.pts = index
        packets += encoder.encode(frame)
    return [re.split(b"\0?\0\0\1", bytes(packet))[1:] for packet in packets]


class RtspHandler(socketserver.BaseRequestHandler):
    def handle(self):
        with suppress(OSError):  # The client disconnected.
            while request := self.request.recv(4096).decode():
                body = SDP if request.startswith("DESCRIBE") else ""
                headers = [re.search(r"CSeq: \d+", request)[0], "Session: 1", f"Content-Length: {len(body)}"]
                if request.startswith("SETUP"):
                    headers.append("Transport: RTP/AVP/TCP;unicast;interleaved=0-1")
                self.request.sendall("\r\n".join(["RTSP/1.0 200 OK", *headers, "", body]).encode())
                if request.startswith("PLAY"):
                    self.send_frames()

    def send_frames(self):
        """Start between two keyframes, as a live camera does."""
        frames, sequence_numbers = self.server.frames, itertools.count()
        for index in itertools.count(self.server.first_frame_index):
            units = frames[index % len(frames)]
            for unit_index, unit in enumerate(units, 1):
                marker_bit = 0x80 * (unit_index == len(units))
                timestamp = index * 90000 // FRAME_RATE
                header = struct.pack(">BBHII", 0x80, 96 | marker_bit, next(sequence_numbers) % 2**16, timestamp, 1)
                self.request.sendall(struct.pack(">cBH", b"$", 0, len(header + unit)) + header + unit)
            time.sleep(1 / FRAME_RATE)


@contextmanager
def serve_h264(first_frame_index):
    """Yield the stream's URL."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), RtspHandler) as server:
        server.daemon_threads, server.frames, server.first_frame_index = True, encode_frames(), first_frame_index
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"rtsp://127.0.0.1:{server.server_address[1]}/live"
        finally:
            server.shutdown()
