"""Import this before cupy. It stands in for the CUDA calls of the real memory pool, and no others.

CuPy's compiled modules take each other's functions from `__pyx_capi__` as they are imported.
"""

import ctypes
import itertools

from cupy_backends.cuda.api import runtime

_addresses = itertools.count(1 << 40, 1 << 30)
_api = ctypes.pythonapi
_api.PyCapsule_GetName.argtypes = [ctypes.py_object]
_api.PyCapsule_GetName.restype = ctypes.c_void_p
_api.PyCapsule_New.argtypes = [ctypes.c_void_p] * 3
_api.PyCapsule_New.restype = ctypes.py_object


def _replace(name, function, result, *parameters):
    callback = ctypes.PYFUNCTYPE(result, *parameters, ctypes.c_int)(function)
    _api.Py_IncRef(ctypes.py_object(callback))
    signature = _api.PyCapsule_GetName(runtime.__pyx_capi__[name])
    runtime.__pyx_capi__[name] = _api.PyCapsule_New(callback, signature, None)


_replace("getDevice", lambda _: 1, ctypes.c_int)
_replace("getDeviceCount", lambda _: 2, ctypes.c_int)
_replace("malloc", lambda size, _: next(_addresses), ctypes.c_ssize_t, ctypes.c_size_t)
_replace("free", lambda address, _: None, ctypes.py_object, ctypes.c_ssize_t)
