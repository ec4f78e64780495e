"""Python's own private names."""

import sys
import threading
from types import FrameType


def running_frame(thread: threading.Thread) -> FrameType | None:
    return sys._current_frames().get(thread.ident or 0)
