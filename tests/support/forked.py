"""gputrail's commands in processes of their own, forked from one that has done their imports.

A daemon's imports take over a second, and most tests need less than that for all the rest.
"""

import contextlib
import functools
import gc
import json
import os
import select
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor


@functools.cache
def _server():
    """It ends when this process does, as that closes the socket."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)  # as each command's will be
    with theirs:
        return ours, subprocess.Popen([sys.executable, "-P", __file__], stdin=theirs, **pipes)


class Forked:
    """The part of subprocess.Popen that the tests use, with pipes for text."""

    def __init__(self, arguments, environment, folder):
        self.args, self.returncode = arguments, None
        (given, stdin), (stdout, out), (stderr, err), (news, tell) = (os.pipe() for _ in range(4))
        request = json.dumps([arguments, environment, str(folder)]).encode()
        socket.send_fds(_server()[0], [request], [given, out, err, tell])
        for descriptor in (given, out, err, tell):
            os.close(descriptor)
        self.stdin, self.stdout, self.stderr = os.fdopen(stdin, "w"), *map(open, (stdout, stderr))
        self._news = os.fdopen(news, "rb", buffering=0)
        self.pid = int(self._news.readline())

    def wait(self, timeout=None):
        if self.returncode is None:
            if not select.select([self._news], [], [], timeout)[0]:
                raise subprocess.TimeoutExpired(self.args, timeout)
            with self._news:
                self.returncode = int(self._news.readline())
        return self.returncode

    def poll(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode

    def communicate(self, timeout=None):
        self.stdin.close()
        readers = ThreadPoolExecutor(2)
        output = [readers.submit(pipe.read) for pipe in (self.stdout, self.stderr)]
        readers.shutdown(wait=False)
        self.wait(timeout)
        return tuple(each.result() for each in output)

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _become_a_command():
    """Serve requests. This returns only in the process that is to run one."""
    requests = socket.socket(fileno=0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        request, descriptors, *_ = socket.recv_fds(requests, 1 << 20, 4)
        if not request:
            os._exit(0)
        if os.fork() == 0:
            break
        for descriptor in descriptors:
            os.close(descriptor)
    requests.detach()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    *streams, tell = descriptors
    pid = os.fork()
    for number, descriptor in enumerate(streams):
        if pid == 0:
            os.dup2(descriptor, number)
        os.close(descriptor)
    if pid:  # this one is the command's parent, and tells the test its id and its exit code
        os.write(tell, b"%d\n" % pid)
        os.write(tell, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)
    os.close(tell)
    arguments, environment, folder = json.loads(request)
    sys.argv = ["gputrail", *arguments]
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)


if __name__ == "__main__":
    import gputrail.app.capture
    import gputrail.app.query
    import gputrail.app.serve
    import gputrail.cli.main

    gc.freeze()
    _become_a_command()
    gputrail.cli.main.main()
