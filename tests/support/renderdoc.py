"""Debian's RenderDoc, and Mesa's software driver for it to capture."""

import sysconfig

from tests.support.debian import unpacked

PACKAGES = "renderdoccmd librenderdoc libegl1 libegl-mesa0 libgl1-mesa-dri libgles2"


class RenderDoc:
    """Once loaded it listens on every interface, so `run` gives it a network of its own."""

    def __init__(self, workspace, own_network):
        root = unpacked("renderdoc", PACKAGES.split(), dependencies=True) / "usr"
        folder = "lib/" + sysconfig.get_config_var("MULTIARCH")
        libraries = root / folder
        self.library = next(root.glob("lib/**/librenderdoc.so"))
        self.command = root / "bin" / "renderdoccmd"
        self._workspace = workspace
        self._launcher = [
            *own_network,
            "env",
            f"LD_LIBRARY_PATH={self.library.parent}:{libraries}:{root.parent / folder}",
            f"LIBGL_DRIVERS_PATH={libraries / 'dri'}",
            f"__EGL_VENDOR_LIBRARY_DIRS={root / 'share/glvnd/egl_vendor.d'}",
            "EGL_PLATFORM=surfaceless",
            "LIBGL_ALWAYS_SOFTWARE=1",
            "DISPLAY=",
            *(f"{name}={workspace.folder}" for name in ("HOME", "RENDERDOC_TEMP")),
        ]

    def run(self, *command, **variables):
        settings = [f"{name}={value}" for name, value in variables.items()]
        return self._workspace.run([*self._launcher, *settings, *command])

    def calls_in(self, capture):
        """The capture as RenderDoc itself reads it, in XML."""
        listing = self._workspace.folder / "listing.xml"
        listing.unlink(missing_ok=True)
        self.run(self.command, "convert", "-f", capture, "-o", listing, "-c", "xml")
        return listing.read_text()
