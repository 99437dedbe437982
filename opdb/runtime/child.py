"""The parent's handle on one child: start it, ask it, see how it died, and leave nothing of it running."""

import contextlib
import itertools
import os
import signal
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from pathlib import Path

from opdb.runtime.channel import Answer, Board, Death, Descriptors, Lost, open_channel, read_file
from opdb.runtime.interrupts import uninterrupted
from opdb.runtime.output import Output
from opdb.runtime.serving import STACK_SIGNAL, serve

Spawn = Callable[[Descriptors], subprocess.Popen[bytes]]  # starts a process in a new session, which calls `serve`

_POLL_SECONDS = 0.1
_SETUP_SECONDS = 120.0  # the least time allowed outside any step, where imports happen
_STDERR_LINES = 8
_STACK_FRAMES = 4
_ENGINE = f"{Path(__file__).parents[1]}{os.sep}"  # its frames say nothing of the kernel


class Child:
    """It leads a process group: Ctrl-C reaches only the parent, and one signal ends all that it started."""

    def __init__(self, answer: Answer, spawn: Spawn | None = None) -> None:
        """A fork, unless `spawn` is given."""
        try:
            with uninterrupted():  # a child that has no watchdog yet would outlive us
                self._start(answer, spawn)
        except KeyboardInterrupt:
            self.close()
            raise

    def _start(self, answer: Answer, spawn: Spawn | None) -> None:
        self._stdout, self._stderr = Output(), Output()
        self._descriptors, theirs = open_channel(self._stdout.writer, self._stderr.writer)
        self._connection = Connection(self._descriptors.socket)
        self._board = Board(self._descriptors)
        self._status: int | None = None
        self._spawned = None if spawn is None else spawn(theirs)
        if self._spawned is not None:
            self.pid = self._spawned.pid
        else:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # about threads, which torch and xdist always have
                self.pid = os.fork()
            if self.pid == 0:
                os.setsid()
                os.close(self._descriptors.socket)
                serve(theirs, answer)
        os.close(theirs.socket)
        # If the parent is killed outright, this shell's input closes. A thread in the child could not do its job: a
        # kernel that hangs may hold the GIL.
        self._watchdog = subprocess.Popen(
            ["/bin/sh", "-c", f"read line; kill -s KILL -- -{self.pid}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    @property
    def step(self) -> str:
        return self._board.read()[1]

    def read_trail(self) -> list[str]:
        """The steps that the last request began, of those that the child logs."""
        return read_file(self._descriptors.trail).split("\0")[:-1]

    def greeting(self, timeout: float) -> object:
        """Waits for the child to start: Ready, or a Death."""
        reply = self._wait(timeout)
        printed = self._stdout.read()  # a second pytest's header, unless it failed
        if isinstance(reply, Death):
            return Death(reply.kind, "", "\n".join([reply.message, *printed.splitlines()[-_STDERR_LINES:]]))
        return reply

    def ask(self, request: object, timeout: float, on_wait: Callable[[str], None] | None = None) -> object:
        """The child's reply, or a Death. `timeout` is per step. `on_wait` is told the step, ten times a second."""
        self._board.clear()
        os.ftruncate(self._descriptors.trail, 0)
        os.lseek(self._descriptors.trail, 0, os.SEEK_SET)  # the child writes at the same position
        with contextlib.suppress(ConnectionError):  # it died while idle, which the wait will show
            self._connection.send(request)
        reply = self._wait(timeout, on_wait)
        return Death("unexpected-error", self.step, reply.message) if isinstance(reply, Lost) else reply

    def pass_on_output(self) -> None:
        """As if the child's work had been done here."""
        sys.stdout.write(self._stdout.read())
        sys.stderr.write(self._stderr.read())

    @uninterrupted()
    def close(self) -> None:
        self._kill()
        self._watchdog.kill()
        self._watchdog.communicate()
        self._connection.close()
        self._board.close()
        self._stdout.close()
        self._stderr.close()
        for descriptor in (self._descriptors.board, self._descriptors.stack, self._descriptors.trail):
            os.close(descriptor)

    def _wait(self, timeout: float, on_wait: Callable[[str], None] | None = None) -> object:
        seen, since = self._board.read(), time.monotonic()
        while not self._has_reply():
            if self._has_ended():  # a process that it forked still holds the socket open
                return self._crash()
            posted = self._board.read()
            if on_wait is not None:
                on_wait(posted[1])
            allowed = timeout if posted[1] else max(timeout, _SETUP_SECONDS)
            if posted != seen:
                seen, since = posted, time.monotonic()
            elif time.monotonic() - since > allowed:
                return self._hang(posted[1], allowed)
        try:
            return self._connection.recv()
        except (EOFError, OSError):
            return self._crash()

    def _has_reply(self) -> bool:
        """Waits a moment for one, and meanwhile takes what the child prints."""
        deadline = time.monotonic() + _POLL_SECONDS
        while (seconds := deadline - time.monotonic()) > 0:
            if self._connection in wait([self._connection, self._stdout.reader, self._stderr.reader], seconds):
                return True
            self._stdout.drain()
            self._stderr.drain()
        return False

    def _crash(self) -> Death:
        status = self._kill()
        if status >= 0:
            cause = f"the process exited with status {status}"
        else:
            name = next((each.name for each in signal.Signals if each == -status), f"signal {-status}")
            cause = f"the process died of {name} ({signal.strsignal(-status)})"
        return Death("crash", self.step, self._with_last_words(cause))

    def _hang(self, step: str, seconds: float) -> Death:
        os.kill(self.pid, STACK_SIGNAL)
        time.sleep(2 * _POLL_SECONDS)
        self._kill()
        return Death("timeout", step, self._with_last_words(f"no result within {seconds:g} s (see --njt-timeout)"))

    def _with_last_words(self, cause: str) -> str:
        stderr = [f"stderr: {line[:300]}" for line in self._stderr.read().splitlines() if line.strip()]
        stack = read_file(self._descriptors.stack).splitlines()
        frames = [f"in {line.strip().removeprefix('File ')}" for line in stack if line.startswith("  File ")]
        frames = list(itertools.takewhile(lambda frame: _ENGINE not in frame, frames))
        return "\n".join([cause, *stderr[-_STDERR_LINES:], *frames[:_STACK_FRAMES]])

    def _has_ended(self) -> bool:
        if self._status is None:
            self._reap(os.WNOHANG)
        return self._status is not None

    def _kill(self) -> int:
        """Ends the whole group. Returns the child's exit status, or minus the signal that it died of."""
        if self._status is None:
            os.kill(self.pid, signal.SIGKILL)  # it may be too young to have its group
        with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS says the latter of a group of zombies
            os.killpg(self.pid, signal.SIGKILL)
        if self._status is None:
            self._reap(0)
        assert self._status is not None
        return self._status

    @uninterrupted()  # a status can be collected only once
    def _reap(self, flags: int) -> None:
        pid, status = os.waitpid(self.pid, flags)
        if pid:
            self._status = os.waitstatus_to_exitcode(status)
            if self._spawned is not None:
                self._spawned.returncode = self._status
