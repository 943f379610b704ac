"""Fault injection: fail or kill a command at its nth file system change below a directory."""

import errno
import itertools
import os
import shutil
import sys
from contextlib import contextmanager

TRUNCATED_CONTENT = b"truncat"
_MUTATING_EVENTS = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.chmod", "os.link"}
_listeners = []


class SimulatedKill(BaseException):
    pass


def _dispatch_audit_event(event, arguments):
    if not _listeners or event not in _MUTATING_EVENTS:
        return
    if event != "open" or arguments[2] & (os.O_WRONLY | os.O_RDWR):
        _listeners[-1](event, str(arguments[0]))


sys.addaudithook(_dispatch_audit_event)


class FaultInjector:
    """An audit listener that raises at change number `step` below `root`.

    `mode` is "error" or "interrupt", which raise once, or "full" or "kill", which also raise at
    every later change, including those of cleanup code. A file being opened is left truncated.
    """

    def __init__(self, root, step, mode):
        self.root, self.step, self.mode = str(root), step, mode
        self.change_count, self.has_fired = 0, False

    def __call__(self, event, path):
        if not _is_below(self.root, event, path):
            return
        is_target = self.change_count == self.step
        self.change_count += 1
        if is_target and event == "open":
            with _suspend_listener(), open(path, "wb") as file:  # noqa: PTH123
                file.write(TRUNCATED_CONTENT)
        if is_target or (self.has_fired and self.mode in ("full", "kill")):
            self.has_fired = True
            if self.mode in ("kill", "interrupt"):
                raise SimulatedKill
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _is_below(root, event, path):
    # shutil.rmtree passes paths relative to a directory descriptor.
    return path.startswith(str(root)) or (event != "open" and not os.path.isabs(path))  # noqa: PTH117


@contextmanager
def _install_listener(listener):
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.pop()


def _suspend_listener():
    return _install_listener(lambda event, path: None)


def snapshot_before_each_write(command, root, snapshot_directory):
    """Run `command` once, and return a copy of `root` as a kill before each change would leave it.

    Where a file is opened for writing, there is a second copy in which that file is truncated.
    """
    snapshots = []

    def take_snapshot():
        snapshots.append(snapshot_directory / str(len(snapshots)) / root.name)
        snapshots[-1].parent.mkdir(parents=True)
        if root.exists():
            shutil.copytree(root, snapshots[-1])

    def handle_change(event, path):
        if _is_below(root, event, path):
            with _suspend_listener():
                take_snapshot()
                if event == "open":
                    take_snapshot()
                    (snapshots[-1] / os.path.relpath(path, root)).write_bytes(TRUNCATED_CONTENT)

    with _install_listener(handle_change):
        command()
    assert snapshots, "the command wrote nothing"
    return snapshots


def inject_fault_at_each_step(command, root, mode, *, prepare):
    """For each change that `command` makes, call `prepare`, fail that change, and yield."""
    for step in itertools.count():
        prepare()
        injector = FaultInjector(root, step, mode)
        try:
            with _install_listener(injector):
                command()
        except BaseException:
            if not injector.has_fired:
                raise
        if not injector.has_fired:
            assert step > 0, "the command wrote nothing"
            return
        yield step
