// What a model's tensors were when a weight was packed from them.
#pragma once

#include "python/objects.hpp"

namespace primcache {

// core/front.py has the contracts.
Ref take_stamp(PyObject *parameters, PyObject *statistics);
Ref matches_stamp(PyObject *stamp, PyObject *parameters, PyObject *statistics);

} // namespace primcache
