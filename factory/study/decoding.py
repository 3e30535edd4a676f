"""Decode a film or a sound file into the cache that `factory.study.media` describes.

Everything is placed by its timestamp, counted from the container's start. Picture and sound each
read the file on their own, so that memory does not depend on how the two are interleaved.
"""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from itertools import zip_longest
from pathlib import Path
from typing import Any, cast

import av
import numpy as np
from av.container import Flags, InputContainer
from av.stream import Discard, Disposition
from av.video.reformatter import VideoReformatter

from factory.atomic import atomically
from factory.errors import InputError
from factory.files import require_file
from factory.study.media import FRAME_HZ, SAMPLE_HZ, SAMPLE_TYPE, Second, compress, write_media

FRAME_AREA = 336 * 224

# Containers round their timestamps, and following that would put clicks into the sound.
_JITTER_S = 0.04
# A step in the timestamps beyond these is a splice or damage, and the true timing is unknown.
_MAX_STEP_BACK_S = 1
_MAX_GAP_S = 3600
# These state a duration. Others have it estimated, from the bit rate or from what is there.
_STATE_DURATION = {"mov", "matroska", "flac"}
_MAX_SHORTFALL_S = 1
# These give every packet the time at which it is shown.
_TIME_EVERY_FRAME = {"mov", "matroska"}
_PROGRESSIVE = 1  # AV_FIELD_PROGRESSIVE
_LOOKAHEAD_PACKETS = 16


class _Damaged(Exception):
    """A fault in the file that FFmpeg passes over."""


def check(source: Path) -> None:
    """Refuse a file that is missing or unreadable or has no stream, from its header alone."""
    require_file(source)
    with _explained(source), _open(source) as container:
        streams = [_choose(container, kind) for kind in ("audio", "video")]
        # FFmpeg offers to show a text file as a film of a terminal.
        if not any(streams) or container.format.name == "tty":
            raise InputError(f"{source} has no picture and no sound. Name a video or audio file.")
        for stream in filter(None, streams):
            if stream.codec_context is None:
                raise InputError(
                    f"{source} has {stream.type} in an unknown codec. Convert it to MP4."
                )


def decode(source: Path, target: Path) -> None:
    """Write the cache of `source` to `target`, whole or not at all."""
    check(source)
    target.parent.mkdir(parents=True, exist_ok=True)
    with _explained(source):
        _require_whole(source)
        with _open(source) as video, _open(source) as audio, atomically(target) as partial:
            write_media(partial, _seconds(_frames(video), _audio(audio)))


@contextmanager
def _explained(source: Path) -> Iterator[None]:
    try:
        yield
    except av.error.PermissionError:
        raise InputError(f"{source} may not be read. Check its permissions.") from None
    except (av.FFmpegError, _Damaged) as error:
        cause = error.strerror if isinstance(error, av.FFmpegError) else error
        raise InputError(
            f"{source} is truncated, damaged or not a media file ({cause}). Download or copy it "
            "again. If it plays as it should, convert it with `ffmpeg -i FILE new.mp4`."
        ) from None


def _open(source: Path) -> InputContainer:
    # FFmpeg would take the start of a relative name such as `take:1.mp4` for a protocol.
    container = av.open(str(source.absolute()), "r", metadata_errors="ignore")
    # PyAV asks for missing timestamps to be made up, which puts those of B-frames out of order.
    container.flags &= ~cast(int, Flags.gen_pts.value)
    return container


def _family(container: InputContainer) -> str:
    return container.format.name.split(",")[0]


def _choose(container: InputContainer, kind: str) -> Any:
    """The stream that ffmpeg takes, or None: a default one, with the most pixels or channels."""

    def merit(stream: Any) -> int:
        codec = stream.codec_context
        if codec is None:
            return -1
        size = codec.width * codec.height if kind == "video" else codec.channels
        return size + 5_000_000 * bool(stream.disposition & Disposition.default)

    streams = [
        stream
        for stream in container.streams
        if stream.type == kind and not stream.disposition & Disposition.attached_pic
    ]
    return max(streams, key=merit, default=None)


def _require_whole(source: Path) -> None:
    """Read every packet without decoding it, since FFmpeg ends a truncated file in silence."""
    if source.stat().st_size < _stated_bytes(source):
        raise _Damaged("it is smaller than its header says")
    with _open(source) as container:
        ends: dict[int, int] = {}
        for packet in container.demux():
            # A WAV file from a pipe states no true size, so its last packet is always short.
            if packet.is_corrupt and _family(container) != "wav":
                raise _Damaged("a packet is incomplete")
            if packet.pts is not None:
                end = packet.pts + (packet.duration or 0)
                ends[packet.stream_index] = max(end, ends.get(packet.stream_index, end))
        times_s = [end * (container.streams[index].time_base or 0) for index, end in ends.items()]
        end_s = float(max(times_s, default=0))
        stated_s = (container.duration or 0) / av.time_base
        if _family(container) in _STATE_DURATION and end_s < stated_s - _MAX_SHORTFALL_S:
            raise _Damaged(f"it ends after {end_s:.1f} s of {stated_s:.1f} s")


def _stated_bytes(source: Path) -> int:
    """The least size that a WAV or AVI file can have by its header, or 0."""
    with source.open("rb") as file:
        magic, size = file.read(4), int.from_bytes(file.read(4), "little")
    # A writer that cannot seek back puts a size of about 2 GB or 4 GB.
    return size if magic == b"RIFF" and size < 2_000_000_000 else 0


def _seconds(frames: Iterable[Second], audio: Iterable[bytes]) -> Iterator[Second]:
    """Add each second's samples to its frames."""
    second = None
    for seen, samples in zip_longest(frames, audio):
        seen, samples = seen or Second([], b"", 0), samples or b""
        heard_s = len(samples) / SAMPLE_TYPE.itemsize / SAMPLE_HZ
        second = Second(seen.frames, samples, max(seen.length_s, heard_s))
        yield second
    if second is None:
        raise _Damaged("it holds no frame and no sample")


@dataclass(frozen=True)
class _Clock:
    """Turns one stream's timestamps into the time since the container's start."""

    origin: int
    numerator: int
    denominator: int

    @classmethod
    def of(cls, stream: Any) -> "_Clock":
        start_s = Fraction(stream.container.start_time or 0, av.time_base)
        unit_s = stream.time_base
        return cls(round(start_s / unit_s), unit_s.numerator, unit_s.denominator)

    def time_s(self, timestamp: int) -> float:
        # One division of integers, so that a frame at exactly 0.5 s is not a little late.
        return (timestamp - self.origin) * self.numerator / self.denominator


def _frames_before(time_s: float) -> int:
    """How many of the cache's frames come before this time."""
    return math.ceil(time_s * FRAME_HZ)


def _packets(stream: Any) -> Iterator[av.Packet]:
    """The stream's packets, and then the empty one that drains its decoder."""
    for other in stream.container.streams:
        if other.index != stream.index:
            other.discard = Discard.all
    return stream.container.demux(stream)


def _timed(stream: Any, packets: Iterable[av.Packet]) -> Iterator[tuple[Any, float, float]]:
    """Each decoded frame, of picture or sound, with its start and its end in seconds."""
    clock, codec, start_s, end_s = _Clock.of(stream), stream.codec_context, -math.inf, 0.0
    is_audio = stream.type == "audio"
    usual_s = 0 if is_audio else float(1 / (stream.guessed_rate or FRAME_HZ))
    for packet in packets:
        for frame in codec.decode(packet):
            timestamp = frame.dts if frame.pts is None else frame.pts
            time_s = end_s if timestamp is None else clock.time_s(timestamp)
            if frame.is_corrupt:
                raise _Damaged(f"the {stream.type} at {time_s:.1f} s is corrupt")
            if not start_s - _MAX_STEP_BACK_S <= time_s <= end_s + _MAX_GAP_S:
                raise _Damaged(f"its time jumps from {end_s:.1f} s to {time_s:.1f} s")
            if is_audio:
                end_s = time_s + frame.samples / frame.sample_rate
            elif timestamp is not None and frame.duration:
                end_s = clock.time_s(timestamp + frame.duration)
            else:
                end_s = time_s + usual_s
            start_s = time_s
            yield frame, start_s, end_s


def _frames(container: InputContainer) -> Iterator[Second]:
    """The picture, second by second."""
    stream = _choose(container, "video")
    if stream is None:
        return
    look, scaler = None, VideoReformatter()
    jpegs: list[bytes] = []
    done_s = 0
    for frame, repeats, until_s in _on_screen(stream):
        look = look or _Look.of(frame, stream.sample_aspect_ratio or 1)
        jpegs += [compress(look.picture(frame, scaler))] * repeats
        while until_s >= done_s + 1:
            yield Second(jpegs[:FRAME_HZ], b"", 1)
            del jpegs[:FRAME_HZ]
            done_s += 1
    if jpegs:
        yield Second(jpegs, b"", until_s - done_s)


def _on_screen(stream: Any) -> Iterator[tuple[av.VideoFrame, int, float]]:
    """The frames to keep, each with how many of the cache's frames it fills and when it goes.

    A frame stays until the next one comes. The first also stands for any time before it.
    """
    stream.codec_context.thread_type = "AUTO"
    packets = _packets(stream)
    if _may_skip(stream):
        packets = _skipping_unseen(stream, packets)
    shown, filled, end_s = None, 0, 0.0
    for frame, start_s, end_s in _timed(stream, packets):  # noqa: B007
        if shown is not None and _frames_before(start_s) > filled:
            yield shown, _frames_before(start_s) - filled, start_s
            filled = _frames_before(start_s)
        shown = frame
    if shown is not None and end_s > 0:
        yield shown, max(_frames_before(end_s) - filled, 0), end_s


def _may_skip(stream: Any) -> bool:
    """Whether each packet is one timed frame, and a non-reference frame is never referred to.

    Interlaced video may have a packet for each field. In HEVC, a higher temporal layer may refer
    to a frame that is marked non-reference.
    """
    codec = stream.codec_context
    is_timed = _family(stream.container) in _TIME_EVERY_FRAME
    return is_timed and codec.name == "h264" and codec.field_order == _PROGRESSIVE


def _skipping_unseen(stream: Any, packets: Iterable[av.Packet]) -> Iterator[av.Packet]:
    """Pass packets on, letting the decoder skip frames that are neither kept nor referred to.

    A frame is not kept if a later one comes on screen before the cache's next frame.
    """
    clock = _Clock.of(stream)
    waiting: deque[tuple[av.Packet, int | None]] = deque()
    latest: dict[int, int] = {}  # by frame of the cache, the last timestamp that is due by then

    def release() -> av.Packet:
        packet, index = waiting.popleft()
        unseen = index is not None and packet.pts != latest.get(index, packet.pts)
        stream.codec_context.skip_frame = "NONREF" if unseen else "DEFAULT"
        return packet

    for packet in packets:
        index = None
        if packet.pts is not None and not packet.is_discard:
            index = _frames_before(clock.time_s(packet.pts))
            latest[index] = max(packet.pts, latest.get(index, packet.pts))
            if len(latest) > _LOOKAHEAD_PACKETS:
                del latest[min(latest)]
        waiting.append((packet, index))
        if len(waiting) > _LOOKAHEAD_PACKETS:
            yield release()
    while waiting:
        yield release()


@dataclass(frozen=True)
class _Look:
    """How a stored frame becomes a picture: scaled, then transposed, then mirrored."""

    width: int
    height: int
    transposed: bool
    step_down: int
    step_across: int

    @classmethod
    def of(cls, frame: av.VideoFrame, pixel_aspect: Fraction | int) -> "_Look":
        shown_width = frame.width * pixel_aspect
        scale = min(math.sqrt(FRAME_AREA / (shown_width * frame.height)), 1 / pixel_aspect, 1)
        width = _even(shown_width * scale, frame.width)
        height = _even(frame.height * scale, frame.height)
        # The display matrix takes (x, y) to (a x + c y, b x + d y).
        matrix: Any = frame.side_data.get("DISPLAYMATRIX")
        a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5] if matrix else (1, 0, 0, 0, 1)
        transposed = bool(abs(b) > abs(a))
        down, across = (b, c) if transposed else (d, a)
        return cls(width, height, transposed, -1 if down < 0 else 1, -1 if across < 0 else 1)

    def picture(self, frame: av.VideoFrame, scaler: VideoReformatter) -> np.ndarray:
        """(h, w, 3) uint8 RGB."""
        pixels = scaler.reformat(
            frame, self.width, self.height, "rgb24", interpolation="BICUBIC", threads=1
        ).to_ndarray()
        if self.transposed:
            pixels = pixels.swapaxes(0, 1)
        return pixels[:: self.step_down, :: self.step_across]


def _even(side: float | Fraction, most: int) -> int:
    return 2 * max(min(round(side / 2), most // 2), 1)


def _audio(container: InputContainer) -> Iterator[bytes]:
    """The sound, second by second. Gaps become silence, and overlaps are cut."""
    stream = _choose(container, "audio")
    if stream is None:
        return
    second_bytes = SAMPLE_HZ * SAMPLE_TYPE.itemsize
    pending, filled = bytearray(), 0
    for first, samples in _resampled(stream):
        while filled < first + len(samples):
            if filled < first:
                piece = np.zeros(min(first - filled, SAMPLE_HZ), SAMPLE_TYPE)
            else:
                piece = samples[filled - first :][:SAMPLE_HZ]
            pending += piece.astype(SAMPLE_TYPE).tobytes()
            filled += len(piece)
            if len(pending) >= second_bytes:
                yield bytes(pending[:second_bytes])
                del pending[:second_bytes]
    if pending:
        yield bytes(pending)


def _resampled(stream: Any) -> Iterator[tuple[int, np.ndarray]]:
    """Pieces of (samples,) int16 sound, each with the index of its first sample."""
    run = None
    for frame, start_s, _ in _timed(stream, _packets(stream)):
        if run and not run.goes_on_with(frame, start_s):
            yield from run.take(last=True)
            run = None
        run = run or _Run(frame, start_s)
        yield from run.add(frame)
    if run:
        yield from run.take(last=True)


class _Run:
    """Unbroken sound of one form. It is resampled by the second, which is faster than by frame."""

    def __init__(self, frame: av.AudioFrame, start_s: float) -> None:
        self._form = _form(frame)
        self._end_s = start_s
        self._next_sample = round(start_s * SAMPLE_HZ)
        self._queue = av.AudioFifo()
        self._resampler = av.AudioResampler("s16", "mono", SAMPLE_HZ, threads=1)

    def goes_on_with(self, frame: av.AudioFrame, start_s: float) -> bool:
        return abs(start_s - self._end_s) <= _JITTER_S and _form(frame) == self._form

    def add(self, frame: av.AudioFrame) -> Iterator[tuple[int, np.ndarray]]:
        frame.pts = None  # The queue refuses timestamps that are not exact.
        self._queue.write(frame)
        self._end_s += frame.samples / frame.sample_rate
        if self._queue.samples >= frame.sample_rate:
            yield from self.take(last=False)

    def take(self, last: bool) -> Iterator[tuple[int, np.ndarray]]:
        queued = self._queue.read()
        frames = self._resampler.resample(queued) if queued else []
        if last:
            frames += self._resampler.resample(None)
        for frame in frames:
            yield self._next_sample, frame.to_ndarray()[0]
            self._next_sample += frame.samples


def _form(frame: av.AudioFrame) -> tuple[int, str, str]:
    return frame.sample_rate, frame.format.name, frame.layout.name
