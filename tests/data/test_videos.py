"""Video decoding and encoding. OpenCV's own FFmpeg build is the reference decoder."""

import os
from fractions import Fraction
from itertools import product
from pathlib import Path

import av
import cv2
import numpy as np
import pytest

from rcnn_jax.data import videos
from rcnn_jax.data.videos import VideoInfo, estimate_frame_count, read_frames, read_video_info
from rcnn_jax.errors import InputError
from rcnn_jax.report.videos import write_video
from tests.data.video_files import make_frames, write_video_file
from tests.data.writers import make_noise_image

CODECS = {
    "mp4": "libx264",
    "mkv": "libx264",
    "webm": "libvpx",
    "avi": "mjpeg",
    "ts": "libx264",
    "flv": "libx264",
    "wmv": "wmv2",
    "mpg": "mpeg2video",
}


def read_with_opencv(path):
    capture, frames = cv2.VideoCapture(str(path)), []
    while (frame := capture.read()[1]) is not None:
        frames.append(frame[..., ::-1])
    return np.array(frames), capture.get(cv2.CAP_PROP_FPS)


def read_pixels(path):
    return np.array([frame.load() for frame in read_frames(path)])


def assert_similar(actual, expected):
    assert actual.shape == expected.shape
    assert np.abs(actual.astype(int) - expected).mean(axis=(1, 2, 3)).max() < 3


def count_frames_before_error(path):
    frames = []
    with pytest.raises(InputError, match=path.name):
        frames.extend(read_frames(path))
    return len(frames)


@pytest.mark.parametrize(("suffix", "codec"), [*CODECS.items(), ("avi", "libx264")])
def test_frames_and_timestamps_are_read_from_each_container(tmp_path, suffix, codec):
    expected = make_frames(12)
    path = write_video_file(tmp_path / f"a.{suffix}", expected, codec=codec)
    times = [(frame.frame_index, frame.timestamp) for frame in read_frames(path)]
    assert times == [(index, index / 25) for index in range(12)]
    assert_similar(read_pixels(path), expected)
    assert estimate_frame_count(path) == 12


def test_variable_frame_rate_gives_presentation_times(tmp_path):
    path = write_video_file(tmp_path / "a.mp4", make_frames(4), rate=10, pts=[3, 4, 9, 11])
    assert [frame.timestamp for frame in read_frames(path)] == [0, 0.1, 0.6, 0.8]


def test_concatenated_recordings_have_increasing_timestamps(tmp_path):
    path = write_video_file(tmp_path / "a.mpg", make_frames(3), codec="mpeg2video")
    path.write_bytes(path.read_bytes() * 2)
    assert [frame.timestamp for frame in read_frames(path)] == [i / 25 for i in range(6)]


@pytest.mark.parametrize(("degrees", "is_mirrored"), [*product((0, 90, 180, -90), (False, True))])
def test_display_matrix_is_applied(tmp_path, degrees, is_mirrored):
    def configure(stream):
        stream.set_display_rotation(degrees, hflip=is_mirrored)
        stream.cctx.sample_aspect_ratio = Fraction(4, 3)

    stored = make_frames(2)
    path = write_video_file(tmp_path / "a.mp4", stored, configure=configure)
    expected = np.rot90(stored, degrees // 90, axes=(1, 2))
    assert_similar(read_pixels(path), expected[:, :, ::-1] if is_mirrored else expected)
    assert read_video_info(path).pixel_aspect_ratio == Fraction(4, 3) ** (-1) ** bool(degrees % 180)
    if not is_mirrored:
        assert_similar(read_pixels(path), read_with_opencv(path)[0])


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_longer_audio_and_trimmed_start_are_not_truncation(tmp_path, suffix):
    path = write_video_file(tmp_path / f"a.{suffix}", make_frames(5), audio_seconds=3)
    assert len([*read_frames(path)]) == 5
    # An edit list hides the frames with negative times, as after trimming on a phone.
    path = write_video_file(tmp_path / "b.mp4", make_frames(40), pts=range(-30, 10))
    assert len([*read_frames(path)]) == 10


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "webm", "avi", "flv"])
def test_truncated_file_yields_its_frames_and_then_raises(tmp_path, suffix):
    frames = [make_noise_image(48, 64, seed) for seed in range(20)]
    options = {"movflags": "faststart"} if suffix == "mp4" else {}
    path = write_video_file(
        tmp_path / f"a.{suffix}", frames, codec=CODECS[suffix], rate=5, **options
    )
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    assert 5 < count_frames_before_error(path) < 20


def test_frames_after_corrupt_data_are_yielded(tmp_path):
    path = write_video_file(tmp_path / "a.mov", make_frames(10), codec="png")
    first, *others = path.read_bytes().split(b"\x89PNG")
    path.write_bytes(b"\x89PNG".join([first, *others[:3]]) + b"JUNK" + b"\x89PNG".join(others[3:]))
    assert count_frames_before_error(path) == 9


def test_unusable_files_raise_without_frames(tmp_path):
    content = write_video_file(tmp_path / "other.mp4", make_frames(3)).read_bytes()
    write_video_file(tmp_path / "other.ts", make_frames(3))
    contents = {
        "empty.mp4": b"",
        "unfinished.mp4": content[: content.index(b"moov")],
        "script.ts": b"export const answer = 42;\n",
        "concat.mp4": b"ffconcat version 1.0\nfile other.mp4\n",
        "playlist.mp4": b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.ts\n#EXT-X-ENDLIST\n",
    }
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    os.mkfifo(tmp_path / "pipe.mp4")
    for name in (*contents, "pipe.mp4", "missing.mp4"):
        assert count_frames_before_error(tmp_path / name) == 0


def test_oversized_frames_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(videos, "MAX_PIXELS", 1000)
    assert count_frames_before_error(write_video_file(tmp_path / "a.mp4", make_frames(1))) == 0


@pytest.mark.parametrize("name", ["concat:a.mp4", "50%d.MP4", os.fsdecode(b"caf\xe9.mp4")])
def test_file_name_is_never_a_protocol_or_pattern(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    write_video_file("b.mp4", make_frames(2)).rename(name)
    assert len([*read_frames(Path(name))]) == 2


@pytest.mark.parametrize("rate", [Fraction(30000, 1001), Fraction(1, 2)])
def test_written_video_keeps_rate_and_colours_and_pads_odd_sides(tmp_path, rate):
    path, colour = tmp_path / "out.mp4", (200, 40, 90)
    with write_video(path, VideoInfo(rate, Fraction(1, 30000), Fraction(4, 3))) as write_frame:
        for index in range(5):
            shape = (47, 63, 3) if index < 4 else (20, 30, 3)
            write_frame(np.full(shape, colour, np.uint8), float(index / rate))
        assert not path.exists()
    expected = np.full((5, 48, 64, 3), colour, np.uint8)
    frames, frame_rate = read_with_opencv(path)
    assert_similar(frames, expected)
    assert_similar(read_pixels(path), expected)
    assert frame_rate == pytest.approx(float(rate))
    assert read_video_info(path).pixel_aspect_ratio == Fraction(4, 3)
    with av.open(path) as container:
        decoder = container.streams.video[0].cctx
        assert (decoder.name, decoder.pix_fmt) == ("h264", "yuv420p")
        assert container.duration == pytest.approx(5e6 / rate, abs=1000)
    assert path.read_bytes().index(b"moov") < path.read_bytes().index(b"mdat")


def test_failed_write_keeps_previous_file(tmp_path):
    path, info = tmp_path / "out.mp4", VideoInfo(Fraction(25), Fraction(1, 25), Fraction(1))
    path.write_bytes(b"previous")
    with pytest.raises(InputError, match=path.name), write_video(path, info) as write_frame:
        write_frame(np.zeros((2, 20_000, 3), np.uint8), 0)  # wider than H.264 allows
    assert [*tmp_path.iterdir()] == [path] and path.read_bytes() == b"previous"
