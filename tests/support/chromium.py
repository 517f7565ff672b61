"""Debian's headless Chromium, driven by Playwright. It can reach nothing but 127.0.0.1."""

import os
import sysconfig
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from tests.support.debian import unpacked

PACKAGES = "chromium-headless-shell fonts-dejavu-core fonts-inter"
FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--no-proxy-server", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def chromium(folder):
    """A browser that keeps its own files in `folder`."""
    root = unpacked("chromium", PACKAGES.split(), dependencies=True)
    fonts = folder / "fonts.conf"
    fonts.write_text(
        f"<fontconfig><dir>{root}/usr/share/fonts</dir><cachedir>{folder}</cachedir></fontconfig>"
    )
    system = sysconfig.get_config_var("MULTIARCH")
    libraries = f"usr/lib/{system}", f"usr/lib/{system}/pulseaudio", f"lib/{system}"
    variables = {
        "LD_LIBRARY_PATH": os.pathsep.join(str(root / each) for each in libraries),
        "FONTCONFIG_FILE": str(fonts),
        "HOME": str(folder),
    }
    with sync_playwright() as playwright:
        program = root / "usr/lib/chromium/chromium-headless-shell"
        browser = playwright.chromium.launch(executable_path=program, args=FLAGS, env=variables)
        try:
            yield browser
        finally:
            browser.close()
