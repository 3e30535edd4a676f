"""The sound as mono samples at one rate, each in the place that its timestamp gives it."""

from collections.abc import Iterator
from typing import Any

import av
import numpy as np
from av.container import InputContainer

from factory.study.decoding.container import choose, demux, timed
from factory.study.media import SAMPLE_HZ, SAMPLE_TYPE

# Containers round their timestamps, and following that would put clicks into the sound.
_JITTER_S = 0.04
_LEAST_MONO_SHARE = 0.01  # of stereo's energy


class OppositePhase(Exception):
    """The two channels cancel when they are mixed."""


def seconds(container: InputContainer) -> Iterator[bytes]:
    """The sound, second by second. Gaps become silence, and overlaps are cut."""
    stream = choose(container, "audio")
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
    run, energy = None, np.zeros(2)
    for frame, start_s, _ in timed(stream, demux(stream)):
        if run and not run.goes_on_with(frame, start_s):
            yield from run.take(last=True)
            run = None
        run = run or _Run(frame, start_s, energy)
        yield from run.add(frame)
    if run:
        yield from run.take(last=True)
    if energy[0] < _LEAST_MONO_SHARE * energy.sum():
        raise OppositePhase


class _Run:
    """Unbroken sound of one form. It is resampled by the second, which is faster than by frame."""

    def __init__(self, frame: av.AudioFrame, start_s: float, energy: np.ndarray) -> None:
        self._energy = energy  # It adds `_stereo_energy` to this.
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
        frames = []
        if queued:
            self._energy += _stereo_energy(queued)
            frames = self._resampler.resample(queued)
        if last:
            frames += self._resampler.resample(None)
        for frame in frames:
            yield self._next_sample, frame.to_ndarray()[0]
            self._next_sample += frame.samples


def _stereo_energy(frame: av.AudioFrame) -> np.ndarray:
    """Of the sum of the two channels, and of their difference. Other layouts have none."""
    if frame.layout.nb_channels != 2:
        return np.zeros(2)
    samples = frame.to_ndarray()
    left, right = (samples if frame.format.is_planar else samples.reshape(-1, 2).T).astype(float)
    return frame.samples * np.array([np.var(left + right), np.var(left - right)])


def _form(frame: av.AudioFrame) -> tuple[int, str, str]:
    return frame.sample_rate, frame.format.name, frame.layout.name
