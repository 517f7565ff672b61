// Keeps the innermost range of each task or generator of this thread where native code can read it.
//
// A kernel is launched, and an NVTX range pushed, without the GIL, so the context variable is out
// of reach. The thread's own state still says which context is running, and this maps it to the
// last range that was opened there. A range that a task only inherited is not seen.
#pragma once

#include "python/module.h"

#include "recorder/ring/layout.h"

namespace gputrail::python {

// `innermost` is 0 if no range is open in that context.
void set_task_range(const PyObject* context, Token innermost);

// Does the same, but only if the context's range is `ended`.
void replace_task_range(const PyObject* context, Token ended, Token innermost);

}  // namespace gputrail::python
