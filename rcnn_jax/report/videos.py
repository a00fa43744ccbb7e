"""Encodes frames with their detections drawn as an MP4 file that browsers play."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from rcnn_jax.data.videos import VideoInfo, convert_video_errors
from rcnn_jax.utils.outputs import replace_atomically

_ENCODER_OPTIONS = {"crf": "20", "preset": "veryfast"}


@contextmanager
def write_video(path: Path, info: VideoInfo) -> Iterator[Callable[[np.ndarray, float], None]]:
    """Yield a function that appends a uint8 RGB frame ``[H, W, 3]`` at a timestamp in seconds.

    The file is H.264 with 4:2:0 chroma, which needs even sides, so an odd side is padded by one
    pixel. All frames are scaled to the first one's size. It replaces ``path`` once it is complete.

    Raises:
        InputError: if the frames cannot be encoded or written.
    """
    import av
    from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc

    previous_pts = -1

    def write_frame(pixels: np.ndarray, timestamp: float) -> None:
        nonlocal previous_pts
        height, width, _ = pixels.shape
        if height % 2 or width % 2:
            pixels = np.pad(pixels, [(0, height % 2), (0, width % 2), (0, 0)], mode="edge")
        if not encoder.is_open:
            encoder.height, encoder.width, _ = pixels.shape
        frame = av.VideoFrame.from_ndarray(pixels, format="rgb24").reformat(
            encoder.width,
            encoder.height,
            "yuv420p",
            dst_colorspace=Colorspace.ITU709,
            dst_color_range=ColorRange.MPEG,
        )
        frame.pts = previous_pts = max(round(timestamp / info.time_base), previous_pts + 1)
        frame.time_base = info.time_base
        container.mux(stream.encode(frame))

    with (
        replace_atomically(path) as temporary_path,
        convert_video_errors(path, "cannot be written"),
        av.open(temporary_path, "w", "mp4", {"movflags": "faststart"}) as container,
    ):
        stream = container.add_stream("libx264", info.frame_rate, _ENCODER_OPTIONS)
        encoder = stream.cctx
        encoder.pix_fmt, encoder.time_base = "yuv420p", info.time_base
        encoder.sample_aspect_ratio = info.pixel_aspect_ratio
        # Without these tags, players guess the colour space from the frame's size.
        encoder.colorspace, encoder.color_range = Colorspace.ITU709, ColorRange.MPEG
        encoder.color_primaries, encoder.color_trc = ColorPrimaries.BT709, ColorTrc.BT709
        yield write_frame
        container.mux(stream.encode())
