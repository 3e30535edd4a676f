"""What a command costs its user: time, memory and waiting with no sign of life."""

import os
import termios
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

import psutil

from tests.commands import start


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_gb: float  # of all its processes together
    silence_s: float  # the longest stretch in which it printed nothing on a terminal


def measure(folder, *arguments, **options):
    began, peak = time.perf_counter(), 0
    screen, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    process = start(folder, *arguments, stderr=terminal, **options)
    os.close(terminal)
    with process, ThreadPoolExecutor(2) as threads:
        threads.submit(process.stdout.read)
        heard = threads.submit(_listen, screen, began)
        while not heard.done():
            with suppress(psutil.Error):
                root = psutil.Process(process.pid)
                family = [root, *root.children(recursive=True)]
                peak = max(peak, sum(one.memory_full_info().pss for one in family))
            with suppress(TimeoutError):  # Looking takes time, so a long run is looked at less.
                heard.result(timeout=min(1, (time.perf_counter() - began) / 10))
    printed, silence_s = heard.result()
    assert process.returncode == 0, printed.decode()
    return Cost(time.perf_counter() - began, peak / 1e9, silence_s)


def _listen(screen, last_s):
    printed, silence_s, chunk = b"", 0, True
    while chunk:
        try:
            chunk = os.read(screen, 2**16)
        except OSError:  # This is how Linux tells that the command has closed the terminal.
            chunk = b""
        printed += chunk
        silence_s, last_s = max(silence_s, time.perf_counter() - last_s), time.perf_counter()
    os.close(screen)
    return printed, silence_s
