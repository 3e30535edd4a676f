import shutil
import subprocess
import sys
import tracemalloc
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pytest
from av.stream import Disposition

from factory.errors import InputError
from factory.study import decoding
from factory.study.decoding import check, decode
from factory.study.media import SAMPLE_HZ, Media, compress

BEEP_S = 0.1


@dataclass(frozen=True)
class Picture:
    """A video stream. `draw` gives a grey level or a (h, w, 3) picture from a frame's time."""

    times_s: object
    draw: object = lambda time_s: 0
    codec: str = "libx264"
    hz: object = 25
    size: tuple = (32, 24)
    pixels: str = "yuv420p"
    pixel_aspect: Fraction | None = None
    turn: tuple | None = None
    disposition: int = 0
    options: dict = field(default_factory=dict)

    def add_to(self, container):
        stream = container.add_stream(self.codec, rate=self.hz, options=self.options)
        stream.cctx.width, stream.cctx.height = self.size
        stream.cctx.pix_fmt, stream.disposition = self.pixels, self.disposition
        if self.pixel_aspect:
            stream.codec_context.sample_aspect_ratio = self.pixel_aspect
        if self.turn:
            stream.set_display_rotation(*self.turn)
        return stream

    def frames(self):
        for time_s in self.times_s:
            pixels = np.full((*self.size[::-1], 3), self.draw(time_s), np.uint8)
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts, frame.time_base = round(time_s * self.hz), 1 / Fraction(self.hz)
            yield frame


@dataclass(frozen=True)
class Sound:
    """An audio stream that exists during `spans_s`, and is silent but for its beeps."""

    spans_s: list
    beeps_s: tuple = ()
    codec: str = "aac"
    hz: int = 48_000
    layout: str = "stereo"
    disposition: int = 0

    def add_to(self, container):
        stream = container.add_stream(self.codec, rate=self.hz, layout=self.layout)
        stream.disposition = self.disposition
        return stream

    def frames(self):
        channels = av.AudioLayout(self.layout).nb_channels
        for start_s, stop_s in self.spans_s:
            stop = round(stop_s * self.hz)
            for first in range(round(start_s * self.hz), stop, 4000):
                times_s = np.arange(first, min(first + 4000, stop)) / self.hz
                on = sum(
                    (beep_s <= times_s) & (times_s < beep_s + BEEP_S) for beep_s in self.beeps_s
                )
                wave = (0.5 * on * np.sin(2 * np.pi * 1000 * times_s)).astype(np.float32)
                frame = av.AudioFrame.from_ndarray(
                    np.tile(wave, (channels, 1)), "fltp", self.layout
                )
                frame.sample_rate, frame.pts, frame.time_base = self.hz, first, Fraction(1, self.hz)
                yield frame


def write(path, *tracks, **options):
    with av.open(path, "w", container_options=options) as container:
        streams = [track.add_to(container) for track in tracks]
        packets = [
            packet
            for track, stream in zip(tracks, streams, strict=True)
            for frame in [*track.frames(), None]
            for packet in stream.encode(frame)
        ]
        container.mux(sorted(packets, key=lambda packet: (packet.dts or 0) * packet.time_base))
    return path


def decoded(source):
    decode(source, source.with_suffix(".arrow"))
    return Media(source.with_suffix(".arrow"))


def steady(length_s, hz=25, start_s=0):
    return [start_s + Fraction(index) / hz for index in range(round(length_s * hz))]


def flash(*at_s):
    return lambda time_s: 255 * any(-0.1 < time_s - one_s < 0.1 for one_s in at_s)


def noise(time_s):
    return np.random.default_rng(round(time_s * 1000)).integers(0, 256, (24, 32, 3))


def greys(media):
    return media.frames(0, 10**6).mean(axis=(1, 2, 3))


def flashes_s(media):
    return list(np.flatnonzero(greys(media) > 128) / 2)


def beeps_s(media):
    loud_s = np.flatnonzero(np.abs(media.audio(0, 10**6)) > 0.2) / SAMPLE_HZ
    return list(loud_s[np.diff(loud_s, prepend=-1) > BEEP_S])


@pytest.mark.parametrize(
    ("name", "video", "audio", "hz", "layout"),
    [
        ("clip.mp4", "libx264", "aac", 44_100, "stereo"),
        ("clip.mp4", "libx264", "aac", 24_000, "mono"),
        ("clip.mov", "libx265", "pcm_s16le", 16_000, "mono"),
        ("clip.mkv", "libx264", "ac3", 48_000, "5.1"),
        ("clip.webm", "libvpx", "libopus", 48_000, "stereo"),
        ("clip.mpg", "mpeg2video", "mp2", 44_100, "stereo"),
        ("clip.ts", "libx264", "mp2", 48_000, "stereo"),
        ("clip.avi", "mpeg4", "pcm_s16le", 22_050, "stereo"),
    ],
)
def test_a_flash_and_a_beep_land_at_their_times(tmp_path, name, video, audio, hz, layout):
    picture = Picture(steady(4), flash(1, 3.5), video)
    sound = Sound([(0, 4)], (1, 3.25), audio, hz, layout)
    media = decoded(write(tmp_path / name, picture, sound))
    assert media.streams == ("audio", "video")
    assert media.duration_s == pytest.approx(4, abs=0.06)
    assert flashes_s(media) == [1, 3.5]
    # Some containers start with the few milliseconds by which the encoder delays the sound.
    assert beeps_s(media) == pytest.approx([1, 3.25], abs=0.012)


def test_nothing_drifts_in_a_long_clip(tmp_path):
    hz = Fraction(6000, 1001)
    picture = Picture(steady(600, hz), lambda time_s: 255 * (597.8 < time_s <= 598), hz=hz)
    sound = Sound([(0, 600)], (1, 598), "pcm_s16le", 11_025, "mono")
    media = decoded(write(tmp_path / "long.mkv", picture, sound))
    assert flashes_s(media) == [598]
    assert beeps_s(media) == pytest.approx([1, 598], abs=0.001)


def test_a_frame_stays_on_screen_until_the_next_one(tmp_path):
    levels = {0: 20, 0.48: 50, 0.52: 80, 1: 110, 1.04: 140, 3.48: 170, 3.52: 200, 4: 230}
    media = decoded(write(tmp_path / "variable.mp4", Picture(list(levels), levels.get)))
    assert greys(media)[:9] == pytest.approx([20, 50, 110, 140, 140, 140, 140, 170, 230], abs=4)


@pytest.mark.parametrize("name", ["late.mkv", "late.mov"])
def test_time_is_counted_from_the_start_of_the_container(tmp_path, name):
    picture = Picture(steady(3, start_s=7), flash(9))
    media = decoded(write(tmp_path / name, picture, Sound([(7, 10)], (8,), "pcm_s16le")))
    assert media.duration_s == pytest.approx(3, abs=0.01)
    assert flashes_s(media) == [2]
    assert beeps_s(media) == pytest.approx([1], abs=0.001)


def test_late_sound_and_its_gaps_are_filled_with_silence(tmp_path):
    sound = Sound([(1.25, 2), (4.5, 5), (5.1, 6)], (1.5, 4.75, 5.5), "pcm_s16le")
    media = decoded(write(tmp_path / "gaps.mkv", Picture(steady(8)), sound))
    assert beeps_s(media) == pytest.approx([1.5, 4.75, 5.5], abs=0.001)
    assert not media.audio(0, 1).any() and not media.audio(2, 4).any()
    assert len(media.audio(0, 8)) == pytest.approx(6 * SAMPLE_HZ, abs=16)
    assert media.duration_s == pytest.approx(8)


def test_sound_may_change_its_channels_part_way(tmp_path):
    parts = [
        write(tmp_path / f"{layout}.ac3", Sound([(0, 1.6)], (1,), "ac3", layout=layout))
        for layout in ("stereo", "5.1")
    ]
    (tmp_path / "both.ac3").write_bytes(b"".join(part.read_bytes() for part in parts))
    second_s = decoded(parts[0]).duration_s + 1
    assert beeps_s(decoded(tmp_path / "both.ac3")) == pytest.approx([1, second_s], abs=0.012)


def test_a_late_picture_keeps_its_time(tmp_path):
    picture = Picture(steady(2, start_s=2), flash(3))
    media = decoded(write(tmp_path / "late.mkv", picture, Sound([(0, 6)], codec="pcm_s16le")))
    assert flashes_s(media) == [3]
    assert len(media.frames(0, 6)) == 8
    assert media.frames(4, 6).shape == (0, 24, 32, 3)


def test_a_live_webm_needs_no_frame_count_or_duration(tmp_path):
    source = write(tmp_path / "live.webm", Picture(steady(3), flash(2), "libvpx"), live="1")
    with av.open(source) as container:
        assert not container.streams.video[0].frames and not container.duration
    assert flashes_s(decoded(source)) == [2]


@pytest.mark.parametrize("name", ["clip.mp4", "clip.mkv"])
def test_skipping_frames_changes_nothing(tmp_path, monkeypatch, name):
    times_s = [
        time_s for time_s in steady(12) if np.random.default_rng(int(time_s * 25)).random() < 0.8
    ]
    picture = Picture(times_s, noise, options={"x264-params": "bframes=5:b-adapt=0:scenecut=0"})
    source = write(tmp_path / name, picture)
    timed, counts = decoding.picture.timed, []

    def counting(*arguments):
        frames = list(timed(*arguments))
        counts.append(len(frames))
        return frames

    monkeypatch.setattr(decoding.picture, "timed", counting)
    skipping = decoded(source).frames(0, 12)
    monkeypatch.setattr(decoding.picture, "_skipping_unseen", lambda stream, packets: packets)
    np.testing.assert_array_equal(skipping, decoded(source).frames(0, 12))
    assert counts[0] < 0.6 * counts[1]


@pytest.mark.parametrize(
    ("size", "pixel_aspect", "shape"),
    [
        ((720, 480), None, (224, 336)),
        ((720, 480), Fraction(8, 9), (238, 316)),
        ((720, 480), Fraction(32, 27), (206, 366)),
        ((3840, 2160), None, (206, 366)),
        ((64, 48), Fraction(2), (24, 64)),
        ((35, 27), None, (26, 34)),
    ],
)
def test_frames_keep_their_shape_on_screen_and_never_grow(tmp_path, size, pixel_aspect, shape):
    picture = Picture([0], codec="mpeg4", size=size, pixel_aspect=pixel_aspect)
    assert decoded(write(tmp_path / "one.mp4", picture)).frames(0, 1).shape == (1, *shape, 3)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_rotation_is_applied(tmp_path, degrees, mirrored):
    stored = np.zeros((32, 64, 3), np.uint8)
    stored[:16, :16, 0] = 255
    picture = Picture([0], lambda _: stored, size=(64, 32), turn=(degrees, mirrored))
    frame = decoded(write(tmp_path / "phone.mp4", picture)).frames(0, 1)[0]
    upright = np.rot90(stored, degrees // 90)[:, :: -1 if mirrored else 1]
    assert frame.shape == upright.shape
    assert np.abs(frame.astype(int) - upright).mean() < 4


def test_a_clip_may_be_shorter_than_a_second(tmp_path):
    sound = Sound([(0, 0.2)], codec="pcm_s16le")
    media = decoded(write(tmp_path / "short.mov", Picture(steady(0.2)), sound))
    assert media.duration_s == pytest.approx(0.2)
    assert media.frames(0, 5).shape == (1, 24, 32, 3)
    assert media.audio(0, 5).shape == (3200,)
    assert not len(media.frames(1, 5)) and not len(media.audio(1, 5))


def test_theora_repeats_a_frame_with_an_empty_packet(tmp_path):
    if not shutil.which("ffmpeg"):
        pytest.skip("the ffmpeg program is not installed")
    source = write(tmp_path / "a.mp4", Picture(steady(3), flash(2)))
    subprocess.run(["ffmpeg", "-v", "error", "-i", source, tmp_path / "a.ogv"], check=True)
    assert flashes_s(decoded(tmp_path / "a.ogv")) == [2]


def test_a_film_may_be_silent(tmp_path):
    media = decoded(write(tmp_path / "silent.mp4", Picture(steady(1.2))))
    assert (media.streams, media.duration_s) == (("video",), pytest.approx(1.2))
    assert (media.audio(0, 2).shape, media.audio(0, 2).dtype) == ((0,), np.float32)


@pytest.mark.parametrize(
    ("name", "codec"), [("a.wav", "pcm_s16le"), ("a.mp3", "libmp3lame"), ("a.flac", "flac")]
)
def test_a_sound_file_has_no_picture_even_with_cover_art(tmp_path, name, codec):
    cover = Picture([0], codec="png", pixels="rgb24", disposition=Disposition.attached_pic)
    tracks = [Sound([(0, 2)], (1.5,), codec), *([] if name == "a.wav" else [cover])]
    media = decoded(write(tmp_path / name, *tracks))
    assert media.streams == ("audio",)
    assert not len(media.frames(0, 2))
    assert beeps_s(media) == pytest.approx([1.5], abs=0.001)
    assert np.abs(media.audio(1, 2)).max() == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize(("first", "chosen_s"), [(0, 2), (Disposition.default, 1)])
def test_the_default_stream_is_chosen_or_else_the_richest(tmp_path, first, chosen_s):
    tracks = [
        Picture(steady(3), flash(1), disposition=first),
        Picture(steady(3), flash(2), size=(64, 48)),
        Sound([(0, 3)], (1,), "pcm_s16le", layout="mono", disposition=first),
        Sound([(0, 3)], (2,), "pcm_s16le"),
    ]
    media = decoded(write(tmp_path / "several.mkv", *tracks))
    assert flashes_s(media) == [chosen_s]
    assert beeps_s(media) == pytest.approx([chosen_s], abs=0.001)


def test_a_window_is_a_slice_of_the_whole(tmp_path):
    media = decoded(write(tmp_path / "a.mp4", Picture(steady(5), noise), Sound([(0, 5)], (2.5,))))
    np.testing.assert_array_equal(media.frames(2, 4), media.frames(0, 5)[4:8])
    np.testing.assert_array_equal(media.audio(2, 4), media.audio(0, 5)[32_000:64_000])


@pytest.mark.parametrize(
    ("name", "track", "options"),
    [
        ("cut.mp4", Picture(steady(8), noise), {}),
        ("cut.mp4", Picture(steady(8), noise), {"movflags": "faststart"}),
        ("cut.mkv", Picture(steady(8), noise), {}),
        ("cut.webm", Picture(steady(8), noise, "libvpx"), {}),
        ("cut.avi", Picture(steady(8), noise, "mpeg4"), {}),
        ("cut.mpg", Picture(steady(8), noise, "mpeg2video"), {}),
        ("cut.mp3", Sound([(0, 8)], (), "libmp3lame"), {}),
        ("cut.wav", Sound([(0, 8)], (), "pcm_s16le"), {}),
        ("cut.flac", Sound([(0, 8)], tuple(range(8)), "flac"), {}),
    ],
)
def test_a_truncated_file_is_refused_and_leaves_nothing(tmp_path, name, track, options):
    source = write(tmp_path / name, track, **options)
    source.write_bytes(source.read_bytes()[: source.stat().st_size * 3 // 5])
    with pytest.raises(InputError, match=rf"{name} is truncated.*copy it again"):
        decoded(source)
    assert list(tmp_path.iterdir()) == [source]


def test_a_wav_file_from_a_pipe_need_not_state_its_length(tmp_path):
    source = write(tmp_path / "piped.wav", Sound([(0, 2)], (1,), "pcm_s16le"))
    content = bytearray(source.read_bytes())
    for offset in (4, content.index(b"data") + 4):
        content[offset : offset + 4] = b"\xff" * 4
    source.write_bytes(content)
    assert decoded(source).duration_s == 2


@pytest.mark.parametrize("name", ["hole.mp4", "hole.mkv"])
def test_a_file_with_a_hole_in_it_is_refused(tmp_path, name):
    source = write(tmp_path / name, Picture(steady(8), noise))
    content = bytearray(source.read_bytes())
    third = len(content) // 3
    content[third : third + third // 2] = bytes(third // 2)
    source.write_bytes(content)
    with pytest.raises(InputError, match=f"{name} is truncated, damaged"):
        decoded(source)
    assert list(tmp_path.iterdir()) == [source]


def test_files_joined_end_to_end_are_refused(tmp_path):
    source = write(tmp_path / "joined.mpg", Picture(steady(3), codec="mpeg2video"))
    source.write_bytes(source.read_bytes() * 2)
    with pytest.raises(InputError, match="time jumps"):
        decoded(source)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("absent.mp4", None, "does not exist"),
        ("empty.mkv", b"", "not a media file"),
        ("pointer.mkv", b"/annex/objects/MD5E-s1--0.mkv\n", "not a media file"),
        ("words.srt", b"1\n00:00:01,000 --> 00:00:02,000\nHello\n", "no picture and no sound"),
        ("words.txt", b"Some words.\n" * 200, "no picture and no sound"),
    ],
)
def test_check_names_the_file_and_the_cause(tmp_path, name, content, cause):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        check(tmp_path / name)


def test_memory_does_not_grow_with_length(tmp_path):
    def peak_bytes(length_s):
        picture = Picture(steady(length_s, 2), noise, hz=2)
        sound = Sound([(0, 1), (length_s - 1, length_s)], codec="pcm_s16le")
        source = write(tmp_path / f"{length_s}.mkv", picture, sound)
        tracemalloc.start()
        try:
            decoded(source)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    short = peak_bytes(20)
    assert peak_bytes(200) < 1.3 * short


def test_the_stored_format_stays_readable(tmp_path):
    jpeg = compress(np.full((2, 4, 3), 90, np.uint8))
    columns = {"frames": [[jpeg]], "audio": [b"\x00\x40\x00\x80"], "length_s": [0.25]}
    batch = pa.record_batch(columns, metadata={"format": "1"})
    with pa.ipc.new_file(tmp_path / "a.arrow", batch.schema) as writer:
        writer.write_batch(batch)
    media = Media(tmp_path / "a.arrow")
    assert media.duration_s == 0.25
    assert media.audio(0, 1).tolist() == [0.5, -1]
    np.testing.assert_array_equal(media.frames(0, 1), np.full((1, 2, 4, 3), 90))


def test_a_damaged_cache_says_how_to_make_it_again(tmp_path):
    (tmp_path / "a.arrow").write_bytes(b"ARROW1")
    with pytest.raises(InputError, match=r"a\.arrow is damaged.*factory prepare"):
        Media(tmp_path / "a.arrow")


def test_the_reader_needs_no_decoder():
    code = "import sys, factory.study.media; assert not {'av', 'ray', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[2])


def test_a_real_clip_gives_the_frames_and_samples_of_ffmpeg(tmp_path):
    source = Path(__file__).parents[3] / "shared" / "data" / "media" / "nasa_13013.mp4"
    if not source.is_file():
        pytest.skip("the NASA clip is not beside this checkout")
    if not shutil.which("ffmpeg"):
        pytest.skip("the ffmpeg program is not installed")

    def ffmpeg(options, dtype):
        command = ["ffmpeg", "-v", "error", "-i", source, *options.split(), "-"]
        return np.frombuffer(subprocess.run(command, capture_output=True, check=True).stdout, dtype)

    decode(source, tmp_path / "nasa.arrow")
    media = Media(tmp_path / "nasa.arrow")
    samples = ffmpeg("-ac 1 -ar 16000 -f s16le", "<i2")
    np.testing.assert_allclose(media.audio(0, 20) * 2**15, samples, atol=2)

    options = "-vf fps=2:round=up:start_time=0,scale=366:206 -pix_fmt rgb24 -f rawvideo"
    expected = ffmpeg(options, np.uint8).reshape(-1, 206, 366, 3)
    frames = media.frames(0, 20)
    assert frames.shape == expected.shape
    assert np.abs(frames.astype(np.int16) - expected).mean(axis=(1, 2, 3)).max() < 2
