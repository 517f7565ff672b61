// The least that `with empty("n"):` can cost when it is written in C in the usual way.
#include <Python.h>

static PyObject* enter(PyObject* self, PyObject* Py_UNUSED(nothing)) { return Py_NewRef(self); }

static PyObject* leave(PyObject* Py_UNUSED(self), PyObject* const* Py_UNUSED(error),
                       Py_ssize_t Py_UNUSED(count)) {
  Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"__enter__", enter, METH_NOARGS, NULL},
    {"__exit__", (PyCFunction)(void (*)(void))leave, METH_FASTCALL, NULL},
    {NULL, NULL, 0, NULL},
};
static PyType_Slot slots[] = {{Py_tp_methods, methods}, {0, NULL}};
static PyType_Spec spec = {"empty_manager.Empty", sizeof(PyObject), 0, Py_TPFLAGS_DEFAULT, slots};

static PyObject* the_only_one;

static PyObject* empty(PyObject* Py_UNUSED(module), PyObject* Py_UNUSED(name)) {
  return Py_NewRef(the_only_one);
}

static PyMethodDef functions[] = {{"empty", empty, METH_O, NULL}, {NULL, NULL, 0, NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "empty_manager", .m_size = -1,
                                 .m_methods = functions};

PyMODINIT_FUNC PyInit_empty_manager(void) {
  PyObject* const type = PyType_FromSpec(&spec);
  the_only_one = type != NULL ? PyObject_CallNoArgs(type) : NULL;
  return the_only_one != NULL ? PyModule_Create(&definition) : NULL;
}
