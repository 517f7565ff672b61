"""The least OpenGL ES program: a context on an off-screen surface, and labelled draws."""

from ctypes import CDLL, byref, c_int, c_void_p

NONE, SURFACE_TYPE, PBUFFER_BIT, RENDERABLE_TYPE, ES2_BIT = 0x3038, 0x3033, 1, 0x3040, 4
WIDTH, HEIGHT, CLIENT_VERSION, COLOR_BUFFER_BIT = 0x3057, 0x3056, 0x3098, 0x4000
DEBUG_SOURCE_APPLICATION, MARKER, NOTIFICATION = 0x824A, 0x8268, 0x826B


def attributes(*values):
    return (c_int * (len(values) + 1))(*values, NONE)


class Scene:
    def __init__(self):
        self.egl, self.gl = egl, _ = CDLL("libEGL.so.1"), CDLL("libGLESv2.so.2")
        for function in (egl.eglGetDisplay, egl.eglCreatePbufferSurface, egl.eglCreateContext):
            function.restype = c_void_p
        self.display = display = c_void_p(egl.eglGetDisplay(None))
        assert egl.eglInitialize(display, None, None)
        config, count = c_void_p(), c_int()
        wanted = attributes(SURFACE_TYPE, PBUFFER_BIT, RENDERABLE_TYPE, ES2_BIT)
        assert egl.eglChooseConfig(display, wanted, byref(config), 1, byref(count))
        size, version = attributes(WIDTH, 64, HEIGHT, 64), attributes(CLIENT_VERSION, 3)
        self.surface = c_void_p(egl.eglCreatePbufferSurface(display, config, size))
        self.context = c_void_p(egl.eglCreateContext(display, config, None, version))
        assert egl.eglMakeCurrent(display, self.surface, self.surface, self.context)

    def draw(self, label):
        self.gl.glPushDebugGroup(DEBUG_SOURCE_APPLICATION, 0, -1, f"draw {label}".encode())
        self.gl.glClear(COLOR_BUFFER_BIT)
        self.gl.glPopDebugGroup()

    def present(self):
        """With no window to swap, the frame ends at the marker that VR runtimes send."""
        text = b"vr-marker,frame_end,type,application"
        self.gl.glDebugMessageInsert(DEBUG_SOURCE_APPLICATION, MARKER, 0, NOTIFICATION, -1, text)
