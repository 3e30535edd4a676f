"""A film's cache without its frames, which take nearly all the time to decode."""

import math
from collections.abc import Iterator
from pathlib import Path

from av.container import InputContainer

from factory.study.decoding import _explained, _seconds, check, sound
from factory.study.decoding.container import Clock, choose, demux, open_container, require_whole
from factory.study.media import Second, write_media


def decode_soundtrack(source: Path, target: Path) -> None:
    """It lasts as long as the film, even if the sound ends sooner or there is none."""
    check(source)
    with _explained(source):
        require_whole(source)
        with open_container(source) as video, open_container(source) as audio:
            write_media(target, _seconds(_blank_picture(video), sound.seconds(audio)))


def _blank_picture(container: InputContainer) -> Iterator[Second]:
    if (stream := choose(container, "video")) is None:
        return
    clock, end_s = Clock.of(stream), 0.0
    for packet in demux(stream):
        if (timestamp := packet.dts if packet.pts is None else packet.pts) is not None:
            end_s = max(end_s, clock.time_s(timestamp + (packet.duration or 0)))
    for second in range(math.ceil(end_s)):
        yield Second([], b"", min(end_s - second, 1))
