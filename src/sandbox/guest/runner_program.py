"""Runs a whole program on real standard input and output: the answer as Python's `__main__`, or a command."""

import atexit
import contextlib
import gc
import io
import os
import signal
import sys
import threading

import runner_answer
from runner_answer import FILE, Send


def flush() -> None:
    """Programs wrap standard output in buffers of their own, and count on the interpreter's exit to flush those."""
    streams = [value for value in gc.get_objects() if issubclass(type(value), io.IOBase)]
    for stream in (sys.stdout, *streams, sys.__stdout__):
        with contextlib.suppress(Exception):
            stream.flush()  # type: ignore[union-attr]


def script(send: Send, stdin: int, stdout: int, code: str, files: "list[list[str]]") -> None:
    os.dup2(stdin, 0)
    os.dup2(stdout, 1)
    reader, writer = (os.fdopen(place, mode, encoding="utf-8", closefd=False) for place, mode in enumerate("rw"))
    vars(sys).update(stdin=reader, __stdin__=reader, stdout=writer, __stdout__=writer)
    atexit._clear()
    server, status = sys.modules["__main__"], 0
    try:
        program = runner_answer.compiled(code)
        send("loaded")
        runner_answer.load(program, "__main__", {"__file__": os.path.abspath(FILE)})
    except SystemExit as end:
        status = end.code & 0xFF if isinstance(end.code, int) else int(end.code is not None)
    except BaseException as error:
        status = 1
        send("error", runner_answer.failure(error, runner_answer.sources_of(code, files)))
    vars(threading)["_shutdown"]()
    atexit._run_exitfuncs()
    flush()
    # The program's finalizers may still write.
    sys.modules["__main__"] = server
    gc.collect()
    flush()
    os._exit(status)


def command(
    send: Send,
    words: "list[str]",
    environment: "dict[str, str]",
    stdin: "int | None" = None,
    stdout: "int | None" = None,
) -> None:
    for descriptor, place in ((stdin, 0), (stdout, 1)):
        if descriptor is not None:
            os.dup2(descriptor, place)
    # Python ignores these, and a program would inherit that.
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    try:
        os.execvpe(words[0], words, {**os.environ, **environment})
    except OSError as error:
        send("invalid", f"cannot start {words[0]}: {error.strerror}")
