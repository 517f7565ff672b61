"""For outside programs that listen on every interface, or broadcast."""

import os
import subprocess

from tests.support.missing import missing

LOOPBACK_ONLY = 'PATH="$PATH:/usr/sbin:/sbin" ip link set lo up && exec "$@"'


def own_network():
    """The start of a command line whose program can reach no socket but its own."""
    user = [] if os.geteuid() == 0 else ["--user", "--map-root-user"]
    prefix = ["unshare", *user, "--net", "sh", "-c", LOOPBACK_ONLY, "sh"]
    try:
        tried = subprocess.run([*prefix, "true"], capture_output=True, text=True)
    except FileNotFoundError:
        missing("unshare is not installed")
    if tried.returncode != 0:
        missing(f"cannot make a network namespace: {tried.stderr.strip()}")
    return prefix
