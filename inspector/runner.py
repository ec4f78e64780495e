"""`inspector run`: runs a program as Python would, and saves its recording however it ends."""

import atexit
import os
import signal
import socket
import sys
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from types import FrameType

from inspector.errors import InspectorError
from inspector.program import enter, execute, users_frames
from inspector.recording import Recording, note_missing_tool, record
from inspector.storage import files, ranks

#: How long the main thread has to answer a signal before it counts as stuck.
_GRACE_SECONDS = 1.0
_FATAL = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


def run(
    program: str,
    arguments: list[str],
    *,
    is_module: bool,
    output: str | None,
    profile: bool = False,
) -> int:
    """Returns the program's exit code, or lets its `SystemExit` or Ctrl-C through."""
    home = enter(program, is_module)
    target = _target(output, program if is_module else Path(home).stem)
    if not is_module and target.exists() and target.samefile(program):
        raise InspectorError(f"cannot save {target}: it is the script")
    sys.argv = [program, *arguments]

    stack = ExitStack()
    saver = _Saver(stack.enter_context(record(profile=profile)), target)
    ending: BaseException | None = None
    try:
        saver.watch_signals()
        execute(home, is_module)
    except BaseException as raised:
        ending = raised
    if ending is not None and not isinstance(ending, SystemExit):
        _print_traceback(ending)
        note_missing_tool(saver._journal, ending)

    saved = saver.save()
    if any(not each.daemon for each in threading.enumerate() if each != threading.current_thread()):
        # Python waits for these threads, and they may compile more.
        atexit.register(stack.close)
        atexit.register(saver.save)
    else:
        stack.close()

    if isinstance(ending, KeyboardInterrupt):
        # Python then dies of SIGINT, which tells a calling shell to stop too.
        sys.excepthook = lambda *_: None
        raise ending
    if isinstance(ending, SystemExit):
        if ending.code not in (None, 0):
            raise ending
    elif ending is not None:
        return 1
    return 0 if saved else 2


def _target(output: str | None, name: str) -> Path:
    """Where to save. It fails now, rather than after hours of work."""
    rank = ranks.launched().get("rank")
    path = Path(os.path.abspath(os.path.expanduser(output or ".")))
    names_folder = (output or "").endswith(("/", os.sep)) or (rank is not None and not path.suffix)
    if path.is_dir() or names_folder:
        path /= name + ranks.SUFFIX
    if rank is not None:
        path = ranks.file_of_rank(path, rank)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InspectorError(f"cannot save {path}: cannot make its folder ({error})") from error
    if not os.access(path.parent, os.W_OK):
        raise InspectorError(f"cannot save {path}: its folder is not writable")
    if path.exists() and not path.is_file():
        raise InspectorError(f"cannot save {path}: it is not a regular file")
    return path


def _print_traceback(error: BaseException) -> None:
    frames = users_frames(error)
    sys.excepthook(type(error), error.with_traceback(frames), frames)


class _Saver:
    """Saves when asked, and when a signal is about to end the process."""

    def __init__(self, recording: Recording, target: Path) -> None:
        self._journal = recording._journal
        self._target = target
        self._process = os.getpid()
        self._lock = threading.Lock()
        self._saving_thread: int | None = None
        self._saves = 0
        self._told = False
        self._postponed: int | None = None

    def save(self) -> bool:
        if os.getpid() != self._process:
            return True
        self._saves += 1
        # With a timeout, since a signal can stop the main thread inside a lock that saving needs.
        locked = self._lock.acquire(timeout=10)
        try:
            self._saving_thread = threading.get_ident()
            files.save(self._journal, self._target)
            if not self._told:
                self._told = True
                _say(f"saved {self._target}")
            return True
        except InspectorError as error:
            _say(str(error))
            return False
        finally:
            self._saving_thread = None
            if locked:
                self._lock.release()
            if self._postponed is not None and threading.current_thread() is _MAIN:
                _die_of(self._postponed)

    def watch_signals(self) -> None:
        if threading.current_thread() is not _MAIN:
            return
        for number in _FATAL:
            # An ignored signal, as under nohup, stays ignored.
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, self._on_signal)
        listener, self._bell = socket.socketpair()
        self._bell.setblocking(False)
        signal.set_wakeup_fd(self._bell.fileno(), warn_on_full_buffer=False)
        threading.Thread(target=self._watch, args=[listener], name="inspector", daemon=True).start()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._release_child)

    def _handles(self, number: int) -> bool:
        return signal.getsignal(number) == self._on_signal

    def _release_child(self) -> None:
        """A forked worker's signals are its own."""
        other = signal.set_wakeup_fd(-1)
        if other != self._bell.fileno():
            signal.set_wakeup_fd(other)
        for number in filter(self._handles, _FATAL):
            signal.signal(number, signal.SIG_DFL)

    def _on_signal(self, number: int, _: FrameType | None) -> None:
        # A handler of the program's may call the one it replaced. It then decides how to end.
        fatal = self._handles(number)
        if fatal:
            self._postponed = number
            self._note(number)
        if self._saving_thread != threading.get_ident():
            self.save()

    def _watch(self, listener: socket.socket) -> None:
        """Python runs no handler while the main thread hangs in C, as in a collective."""
        while received := listener.recv(1):
            number = received[0]
            if number not in (*_FATAL, signal.SIGINT):
                continue
            saves = self._saves
            time.sleep(_GRACE_SECONDS)
            if self._saves != saves or self._postponed is not None:
                continue
            if self._handles(number):
                self._note(number)
            self.save()
            if self._handles(number):
                # Only the main thread can restore the default action.
                os._exit(128 + number)

    def _note(self, number: int) -> None:
        name = signal.Signals(number).name
        compiling = " and ".join(f"`{function}`" for function in list(self._journal.compiling))
        during = f", while it compiled {compiling}" if compiling else ""
        self._journal.note(f"{name} ended the process{during}. A call still running is left out.")


_MAIN = threading.main_thread()


def _die_of(number: int) -> None:
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    # Process 1 of a container is immune to default actions.
    os._exit(128 + number)


def _say(message: str) -> None:
    """Writes past `sys.stderr`, which the program may have closed or be in the middle of using."""
    with suppress(OSError):
        os.write(2, os.fsencode(f"inspector: {message}\n"))
