"""Debian's Nsight Systems, which traces NVTX with no GPU."""

import os
import sqlite3
from contextlib import closing

from tests.support.debian import unpacked


class Nsight:
    """Its agent opens sockets, so it runs in a network of its own."""

    def __init__(self, workspace, own_network):
        # Without their dependencies, which are mostly for the UI. The importer needs two.
        root = unpacked("nsight", ["nsight-systems", "nsight-systems-target"], dependencies=False)
        needed = unpacked("nsight-libraries", ["libssh-4", "libpfm4"], dependencies=True)
        libraries = [needed / top / "x86_64-linux-gnu" for top in ("usr/lib", "lib")]
        host = root / "usr/lib/nsight-systems/host-linux-x64"
        beside = root / "usr/lib/x86_64-linux-gnu/nsight-systems"
        for link, target in (
            (beside / host.name, host),
            (beside.parent / "libssh.so.4", libraries[0] / "libssh.so.4"),
        ):
            if not link.is_symlink():
                link.symlink_to(os.path.relpath(target, link.parent))
        self._workspace = workspace
        self._report = workspace.folder / "report"
        self._launcher = [*own_network, "env", f"LD_LIBRARY_PATH={libraries[0]}:{libraries[1]}"]
        self._launcher += [f"{name}={workspace.folder}" for name in ("HOME", "TMPDIR")]
        self.profile = [
            beside / "target-linux-x64/nsys",
            "profile",
            "--trace=nvtx",
            "--sample=none",
            "--cpuctxsw=none",
            "--export=sqlite",
            f"--output={self._report}",
        ]

    def run(self, *command, **variables):
        return self._workspace.run([*self._launcher, *command], **variables)

    def start(self, *command):
        return self._workspace.start([*self._launcher, *command])

    def sql(self, query):
        with closing(sqlite3.connect(self._report.with_suffix(".sqlite"))) as export:
            return export.execute(query).fetchall()
