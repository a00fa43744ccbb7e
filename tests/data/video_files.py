"""Writers of small video files."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np


def make_frames(count, height=48, width=64):
    """Return dark frames with a bright rectangle, whose left edge is at 2 + index modulo 40."""
    frames = np.zeros((count, height, width, 3), np.uint8)
    for index, frame in enumerate(frames):
        frame[4:20, 2 + index % 40 : 22 + index % 40] = 220
    return frames


def write_video_file(
    path, frames, *, codec="libx264", rate=25, pts=None, configure=None, audio_seconds=0, **options
):
    """Encode ``frames``. ``configure`` receives the stream, and ``options`` are the muxer's."""
    with av.open(Path(path), "w", container_options=options) as container:
        stream = container.add_stream(codec, rate)
        stream.cctx.height, stream.cctx.width = frames[0].shape[:2]
        stream.cctx.pix_fmt = {"mjpeg": "yuvj420p", "png": "rgb24"}.get(codec, "yuv420p")
        if configure:
            configure(stream)
        audio = container.add_stream("aac", 8000) if audio_seconds else None
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts, frame.time_base = pts[index] if pts else index, 1 / Fraction(rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if audio:
            samples = np.zeros((2, 8000 * audio_seconds), np.float32)
            frame = av.AudioFrame.from_ndarray(samples, format="fltp", layout="stereo")
            frame.sample_rate, frame.pts = 8000, 0
            container.mux(audio.encode(frame) + audio.encode())
    return Path(path)
