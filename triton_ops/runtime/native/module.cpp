// The launcher as a Python module: its settings, its way to the planner, and the short way for our functions.
#include <Python.h>
#include <c10/util/bit_cast.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/MemoryFormat.h>

#include "launcher.h"

// python_variable.h would double the time of the build. `configure` checks the one thing that we assume.
PyObject* THPVariable_Wrap(const at::TensorBase& tensor);
extern PyObject *THPVariableClass, *ParameterClass;

namespace triton_ops {
namespace {

PyObject *launch_listeners, *out_of_memory_error, *memory_format_type;

const at::TensorBase& unpack(PyObject* tensor) {
  return *reinterpret_cast<const at::TensorBase*>(tensor + 1);
}

PyObject* to_python(const Leaf& leaf) {
  switch (leaf.kind) {
    case Leaf::kBool: return PyBool_FromLong(leaf.bits);
    case Leaf::kInt: return PyLong_FromLongLong(leaf.bits);
    case Leaf::kFloat: return PyFloat_FromDouble(c10::bit_cast<double>(leaf.bits));
    case Leaf::kText: return PyUnicode_DecodeUTF8(static_cast<const char*>(leaf.data), leaf.bits, "replace");
    case Leaf::kList: return Py_BuildValue("[L]", static_cast<long long>(leaf.bits));
    case Leaf::kTensor: return THPVariable_Wrap(leaf.tensor());
    default: Py_RETURN_NONE;
  }
}

PyObject* to_python(const Leaves& leaves) {
  PyObject* given = PyList_New(leaves.size());
  for (size_t k = 0; given && k < leaves.size(); k++) {
    PyList_SET_ITEM(given, k, to_python(leaves[k]));
  }
  return given;
}

// It refuses whatever is not of the very types that the dispatcher hands over.
bool add_leaves(PyObject* x, const Argument& argument, Leaves& leaves, bool is_element = false) {
  const auto add = [&](Leaf::Kind kind, int64_t bits, const void* data = nullptr) {
    return leaves.push_back({kind, argument.varies, argument.written, argument.is_size, bits, data}), true;
  };
  auto* type = reinterpret_cast<PyObject*>(Py_TYPE(x));
  if (type == THPVariableClass || type == ParameterClass) {
    return argument.is_tensor && add(Leaf::kTensor, 0, &unpack(x));
  }
  if (x == Py_None) {
    return add(Leaf::kNone, 0);
  }
  if (!is_element && (PyList_CheckExact(x) || PyTuple_Check(x))) {
    PyObject** items = PySequence_Fast_ITEMS(x);
    return add(Leaf::kList, Py_SIZE(x)) && std::all_of(items, items + Py_SIZE(x), [&](PyObject* item) {
      return add_leaves(item, argument, leaves, true);
    });
  }
  if (argument.is_tensor) {
    return false;
  }
  if (PyLong_CheckExact(x)) {
    int overflow = 0;
    const int64_t value = PyLong_AsLongLongAndOverflow(x, &overflow);
    return !overflow && (argument.is_float ? add(Leaf::kFloat, c10::bit_cast<int64_t>(double(value)))
                                           : add(Leaf::kInt, value));
  }
  if (PyUnicode_CheckExact(x)) {
    return PyUnicode_IS_ASCII(x) && add(Leaf::kText, PyUnicode_GET_LENGTH(x), PyUnicode_DATA(x));
  }
  return PyFloat_CheckExact(x) ? add(Leaf::kFloat, c10::bit_cast<int64_t>(PyFloat_AS_DOUBLE(x)))
      : PyBool_Check(x)        ? add(Leaf::kBool, x == Py_True)
      : argument.varies        ? false
      : THPDtype_Check(x)      ? add(Leaf::kInt, int64_t(reinterpret_cast<THPDtype*>(x)->scalar_type))
                               : type == memory_format_type &&
              add(Leaf::kInt, int64_t(reinterpret_cast<THPMemoryFormat*>(x)->memory_format));
}

bool read_call(const Route& route, PyObject* positional, PyObject* named, Leaves& leaves) {
  const size_t given = PyTuple_GET_SIZE(positional);
  Py_ssize_t unused = named ? PyDict_GET_SIZE(named) : 0;
  for (const Argument& argument : route.arguments) {
    PyObject* x = argument.position < given ? PyTuple_GET_ITEM(positional, argument.position) : nullptr;
    if (!x && unused && (x = PyDict_GetItem(named, static_cast<PyObject*>(argument.name)))) {
      unused--;
    }
    if (!(x = x ? x : static_cast<PyObject*>(argument.default_value)) || !add_leaves(x, argument, leaves)) {
      return false;
    }
  }
  return !unused && given <= route.arguments.size();
}

// Keeps torch's warnings for Python, such as that of a synchronization. They would go straight to stderr.
struct Warnings : c10::WarningHandler {
  std::vector<std::string> texts;
  c10::WarningUtils::WarningHandlerGuard guard{this};

  void process(const c10::Warning& warning) override { texts.push_back(warning.msg()); }
};

// Without the GIL, as torch's own functions: a launch may block. Null if Python now has an error.
PyObject* serve_for_python(const Route& route, Call& call) {
  // The leaves point into Python's objects, which another thread could now take out of their list.
  c10::SmallVector<at::TensorBase, 8> held;
  held.reserve(call.leaves.size());
  for (Leaf& leaf : call.leaves) {
    leaf.data = leaf.kind == Leaf::kTensor ? &held.emplace_back(leaf.tensor()) : leaf.data;
  }
  struct Unlocked {
    PyThreadState* state = PyEval_SaveThread();
    ~Unlocked() noexcept(false) { PyEval_RestoreThread(state); }
  };
  std::vector<std::string> texts;
  {
    const Unlocked unlocked;
    Warnings warnings;
    if (!serve(route, call)) {
      call.results.clear();
    }
    texts = std::move(warnings.texts);
  }
  for (const std::string& text : texts) {
    if (PyErr_WarnEx(PyExc_UserWarning, text.c_str(), 1) < 0) {
      return nullptr;
    }
  }
  if (call.results.size() <= 1) {
    return call.results.empty() ? Py_NewRef(Py_None) : THPVariable_Wrap(call.results[0]);
  }
  PyObject* results = PyTuple_New(call.results.size());
  for (size_t k = 0; results && k < call.results.size(); k++) {
    PyTuple_SET_ITEM(results, k, THPVariable_Wrap(call.results[k]));
  }
  return results;
}

// The planner lets only the likes of Ctrl-C out. They cannot pass through the dispatcher, so they follow the call.
void raise_soon() {
  PyObject *type, *error, *traceback;
  PyErr_Fetch(&type, &error, &traceback);
  PyErr_NormalizeException(&type, &error, &traceback);
  Py_XDECREF(type);
  Py_XDECREF(traceback);
  Py_AddPendingCall([](void* pending) {
    auto* raised = static_cast<PyObject*>(pending);
    PyErr_SetObject(reinterpret_cast<PyObject*>(Py_TYPE(raised)), raised);
    Py_DECREF(raised);
    return -1;
  }, error);
}

// An error of a call that Python ran, on its way to that call's caller.
thread_local struct {
  PyObject *type, *value, *traceback;
} caught;

PyObject* rethrow(PyObject* const*) {
  const auto error = std::exchange(caught, {});
  PyErr_Restore(error.type, error.value, error.traceback);
  return nullptr;
}

using Function = PyObject*(PyObject* const* args);

template <Function function, Py_ssize_t arguments>
PyObject* guarded(PyObject*, PyObject* const* args, Py_ssize_t given) {
  try {
    return given == arguments ? function(args) : PyErr_Format(PyExc_TypeError, "takes %zd arguments", arguments);
  } catch (const c10::OutOfMemoryError& error) {
    PyErr_SetString(out_of_memory_error, error.what_without_backtrace());
  } catch (const c10::Error& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what_without_backtrace());
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

template <typename T>
T& at_address(PyObject* address) {
  return *static_cast<T*>(PyLong_AsVoidPtr(address));
}

// (routes, operands, params): the result of a call whose plan is known. None leaves it to the dispatcher, which
// checks its types. With a gradient to record, the answer is a list: of a number that tells the route's position
// and which arguments require one, and of the result, unless the route records another op in its place.
PyObject* call(PyObject* const* args) {
  for (Py_ssize_t k = 0; k < PyList_GET_SIZE(args[0]); k++) {
    const Route& route = at_address<Route>(PyList_GET_ITEM(args[0], k));
    if (Call call; read_call(route, args[1], args[2], call.leaves)) {
      const Autograd autograd = autograd_of(call.leaves);
      if (is_watched() || !is_plain(route.has_autocast, call.leaves) || autograd == Autograd::kForward ||
          !find_entry(route, call, false)) {
        break;
      }
      if (autograd == Autograd::kNone) {
        return serve_for_python(route, call);
      }
      uint64_t kinds = 0;
      for (const Leaf& leaf : call.leaves) {
        kinds = leaf.kind == Leaf::kTensor ? kinds * 3 + 1 + leaf.tensor().requires_grad()
            : leaf.kind == Leaf::kNone     ? kinds * 3
                                           : kinds;
      }
      PyObject* result = route.records_itself ? serve_for_python(route, call) : Py_NewRef(Py_None);
      return result ? Py_BuildValue("[KN]", static_cast<unsigned long long>(kinds << 8 | k), result) : nullptr;
    }
  }
  Py_RETURN_NONE;
}

// (tensors): whether only autograd would see a call of an op that autocast has a rule for.
PyObject* is_unseen(PyObject* const* args) {
  Leaves leaves;
  Argument tensor{};
  tensor.is_tensor = true;
  return PyBool_FromLong(add_leaves(args[0], tensor, leaves) && !is_watched() && is_plain(true, leaves));
}

// (route, arguments): for a call that is checked and below autograd. None if it is Python's to run.
PyObject* run(PyObject* const* args) {
  const Route& route = at_address<Route>(args[0]);
  Call call;
  const bool found = !has_launch_listeners() && !is_planning && read_call(route, args[1], nullptr, call.leaves) &&
      find_entry(route, call, true);
  return found ? serve_for_python(route, call) : Py_NewRef(Py_None);
}

// (name, overload, planner, unkeyed, is_direct, has_autocast, arguments, unplanned, records_itself,
// is_above_autograd, differentiates): the address of a new route.
PyObject* add_route(PyObject* const* args) {
  auto* route = new Route;
  route->name = PyUnicode_AsUTF8(args[0]), route->overload = PyUnicode_AsUTF8(args[1]);
  route->planner = Py_NewRef(args[2]), route->unkeyed = static_cast<Counter*>(PyLong_AsVoidPtr(args[3]));
  route->unplanned = static_cast<Counter*>(PyLong_AsVoidPtr(args[7]));
  route->is_direct = args[4] == Py_True, route->has_autocast = args[5] == Py_True;
  route->records_itself = args[8] == Py_True, route->is_above_autograd = args[9] == Py_True;
  route->differentiates = args[10] == Py_True;
  for (Py_ssize_t k = 0; k < PyList_GET_SIZE(args[6]); k++) {
    int varies, is_size, written, is_tensor, is_float;
    Py_ssize_t position;
    PyObject *name, *default_value = nullptr, *item = Py_NewRef(PyList_GET_ITEM(args[6], k));
    if (!PyArg_ParseTuple(item, "pppppnU|O", &varies, &is_size, &written, &is_tensor, &is_float, &position,
                          &name, &default_value)) {
      return nullptr;
    }
    route->arguments.push_back({bool(varies), bool(is_size), bool(written), bool(is_tensor), bool(is_float),
                                size_t(position), name, default_value});
  }
  return PyLong_FromVoidPtr(route);
}

// (route, mode, on_cpu)
PyObject* set_mode(PyObject* const* args) {
  Route& route = at_address<Route>(args[0]);
  if ((route.mode = PyLong_AsLong(args[1]))) {
    install(route, args[2] == Py_True);
  }
  Py_RETURN_NONE;
}

PyObject* remove_route(PyObject* const* args) {
  uninstall(at_address<Route>(args[0]));
  Py_RETURN_NONE;
}

// (driver, capacity, launch listeners, OutOfMemoryError, memory_format, a tensor, the address of its impl)
PyObject* configure(PyObject* const* args) {
  TORCH_CHECK(unpack(args[5]).unsafeGetTensorImpl() == PyLong_AsVoidPtr(args[6]), "a tensor's layout is new to us");
  driver = at_address<Driver>(args[0]), capacity = PyLong_AsSize_t(args[1]);
  launch_listeners = Py_NewRef(args[2]), out_of_memory_error = Py_NewRef(args[3]);
  memory_format_type = Py_NewRef(args[4]);
  Py_RETURN_NONE;
}

PyObject* set_settings(PyObject* const* args) {
  settings = PyLong_AsLong(args[0]);
  Py_RETURN_NONE;
}

PyObject* publish(PyObject* const* args) {
  __atomic_store_n(&at_address<Kernel>(args[0]).ready, 1, __ATOMIC_RELEASE);
  Py_RETURN_NONE;
}

PyObject* clear(PyObject* const*) {
  clear_cache();
  Py_RETURN_NONE;
}

PyObject* size(PyObject* const*) {
  return PyLong_FromSize_t(cache_size());
}

PyObject* dtype_code(PyObject* const* args) {
  TORCH_CHECK(THPDtype_Check(args[0]), "expected a dtype");
  return PyLong_FromLong(long(reinterpret_cast<THPDtype*>(args[0])->scalar_type));
}

#define METHOD(name, arguments) \
  {#name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(guarded<name, arguments>)), METH_FASTCALL, nullptr}

PyMethodDef methods[] = {
    METHOD(call, 3),      METHOD(run, 2),          METHOD(add_route, 11), METHOD(set_mode, 3),
    METHOD(configure, 7), METHOD(set_settings, 1), METHOD(publish, 1),   METHOD(remove_route, 1),
    METHOD(clear, 0),     METHOD(size, 0),         METHOD(dtype_code, 1), METHOD(is_unseen, 1),
    METHOD(rethrow, 0),   {nullptr, nullptr, 0, nullptr},
};

PyModuleDef definition{PyModuleDef_HEAD_INIT, "launcher", nullptr, -1, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace

// Read without the GIL: a stale length only means that a profiler starts one call later.
bool has_launch_listeners() {
  return Py_SIZE(launch_listeners) != 0;
}

EntryPointer ask_planner(const Route& route, int mode, const Leaves& leaves) {
  if (!Py_IsInitialized()) {
    return nullptr;
  }
  struct Planning {
    PyGILState_STATE state = PyGILState_Ensure();
    Planning() { is_planning = true; }
    ~Planning() { is_planning = false, PyGILState_Release(state); }
  } const planning;
  PyObject* words = PyObject_CallFunction(static_cast<PyObject*>(route.planner), "iN", mode, to_python(leaves));
  if (!words) {
    raise_soon();
    return nullptr;
  }
  EntryPointer entry;
  if (PyBytes_Check(words)) {
    entry = std::make_shared<Entry>(reinterpret_cast<const int64_t*>(PyBytes_AS_STRING(words)));
  }
  Py_DECREF(words);
  return entry;
}

// Undefined where Python leaves the call to aten after all.
at::TensorBase run_in_python(const Entry& entry, const Leaves& leaves) {
  at::TensorBase result;
  if (Py_IsInitialized()) {
    const PyGILState_STATE state = PyGILState_Ensure();
    if (PyObject* found = PyObject_CallFunction(reinterpret_cast<PyObject*>(entry.steps[0]), "N", to_python(leaves))) {
      result = found == Py_None ? at::TensorBase() : unpack(found);
      Py_DECREF(found);
    } else {
      PyErr_Fetch(&caught.type, &caught.value, &caught.traceback);
    }
    PyGILState_Release(state);
  }
  if (caught.type) {
    throw_through_torch();
  }
  return result;
}

}  // namespace triton_ops

PyMODINIT_FUNC PyInit_launcher() {
  return PyModule_Create(&triton_ops::definition);
}
