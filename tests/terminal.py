"""A terminal to print into, and what a user would then see on it."""

import contextlib
import fcntl
import os
import pty
import struct
import sys
import termios
import threading

import pyte


class Terminal:
    def __init__(self, columns=80, rows=50):
        self._screen = pyte.Screen(columns, rows)
        self.raw = b""

    @contextlib.contextmanager
    def attached(self):
        """Make this terminal ``sys.stderr``."""
        master, slave = pty.openpty()
        size = struct.pack("HHHH", self._screen.lines, self._screen.columns, 0, 0)
        fcntl.ioctl(slave, termios.TIOCSWINSZ, size)
        reader = threading.Thread(target=self._read, args=(master,))
        reader.start()
        with open(slave, "w", encoding="utf-8") as stream, contextlib.redirect_stderr(stream):
            yield self
            sys.stderr.flush()
        reader.join()
        os.close(master)
        pyte.ByteStream(self._screen).feed(self.raw)

    def _read(self, master):
        # Reading fails once the other end is closed.
        with contextlib.suppress(OSError):
            while data := os.read(master, 65536):
                self.raw += data

    @property
    def lines(self):
        return "\n".join(line.rstrip() for line in self._screen.display).rstrip().splitlines()

    @property
    def is_tidy(self):
        """Whether the next prompt would start on a fresh line, right below the output."""
        return (self._screen.cursor.x, self._screen.cursor.y) == (0, len(self.lines))
