"""Running a model in a child process, so that a runtime that crashes or hangs does not take the command with it.

Parent and child exchange pickles of their own making over the child's standard input and output. A child ends when
its input closes, which it also does if the parent is killed.
"""

import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import IO, Any, Self

from opforge.backends.common.foreign import runtime_errors
from opforge.core.errors import ModelError, OpforgeError

_CLOSED = object()


class Stopped(Exception):
    """The child is gone. The message continues a sentence about its runtime."""


class Crashed(Stopped):
    pass


class TimedOut(Stopped):
    pass


class Worker:
    """Calls `load` in a child, which starts at once, and then the function that `load` returned.

    Each wait may last `seconds`. What the child raises is raised here as an `OpforgeError`.
    """

    def __init__(self, load: Callable[[], Callable[[Any], Any]], seconds: float) -> None:
        self._seconds, self._is_loaded = seconds, False
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        # The child looks for modules where this process does, and not first in the working directory.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if os.environ.get("OPFORGE_TRACEBACK") else subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        )
        self._listener = threading.Thread(target=_relay, args=(self._process.stdout, self._replies), daemon=True)
        self._listener.start()
        self._send(load)

    def wait_until_loaded(self) -> None:
        if not self._is_loaded:
            self._receive()
            self._is_loaded = True

    def __call__(self, argument: Any) -> Any:
        self.wait_until_loaded()
        self._send(argument)
        return self._receive()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._listener.join()
        for stream in filter(None, (self._process.stdin, self._process.stdout)):
            with contextlib.suppress(OSError):
                stream.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _send(self, message: Any) -> None:
        assert self._process.stdin is not None
        # If the child has gone, the reply says so.
        with contextlib.suppress(OSError):
            _write(self._process.stdin, message)

    def _receive(self) -> Any:
        try:
            reply = self._replies.get(timeout=self._seconds)
        except queue.Empty:
            self.close()
            raise TimedOut(f"did not finish within {self._seconds:g} s") from None
        if reply is _CLOSED:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(self._seconds)
            self.close()
            status = self._process.returncode
            raise Crashed(f"crashed ({signal.strsignal(-status) if status < 0 else f'exit status {status}'})")
        if isinstance(reply, OpforgeError):
            raise reply
        return reply


def serve() -> None:
    """The child's side."""
    # Whatever a runtime prints must stay out of the replies.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    # On Windows, a DLL that inspects standard input as it loads waits for any thread that is reading it (NumPy's issue
    # 24290). So the requests move to a descriptor of their own, and standard input is left empty.
    incoming = os.fdopen(os.dup(0), "rb")
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def listen() -> None:
        try:
            _relay(incoming, requests)
        finally:
            os._exit(1)

    threading.Thread(target=listen, daemon=True).start()
    function = _attempt(requests.get())
    _write(replies, function if isinstance(function, OpforgeError) else None)
    while True:
        _write(replies, _attempt(function, requests.get()))


def _attempt(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        with runtime_errors(""):
            return function(*arguments)
    except OpforgeError as error:
        return type(error)(str(error).removeprefix(": "))
    except (OSError, MemoryError) as error:
        return ModelError(str(error) or "out of memory")


def _write(stream: IO[bytes], message: Any) -> None:
    pickle.dump(message, stream)
    stream.flush()


def _relay(stream: IO[bytes], messages: "queue.SimpleQueue[Any]") -> None:
    with contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):
        while True:
            messages.put(pickle.load(stream))
    messages.put(_CLOSED)
