"""Standard output that fails with a short message, and not with a traceback."""

import io
import os
import sys

from storyray.errors import StoryrayError


class _Output(io.TextIOWrapper):
    def write(self, text: str) -> int:
        try:
            return super().write(text)
        except OSError as error:
            # Python would try the unwritten text again as it exits, and report that too.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.fileno())
            if isinstance(error, BrokenPipeError):  # the reader, such as `head`, has had enough
                sys.exit(1)
            raise StoryrayError(f"Cannot write to standard output: {error.strerror}.") from None


def open_standard_output() -> io.TextIOWrapper:
    """Returns a line-buffered replacement for `sys.stdout`, in UTF-8 whatever the locale."""
    if sys.stdout is None:
        raise StoryrayError("Standard output is closed. Redirect it to a file or to /dev/null.")
    return _Output(sys.stdout.buffer, encoding="utf-8", line_buffering=True)
