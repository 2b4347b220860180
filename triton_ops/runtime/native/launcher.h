// What the parts of the launcher share. It replays the plans that Python makes, and knows no op by name.
// The parts are built side by side, and each includes as little of torch as it can: users wait for the build.
#pragma once

#include <ATen/core/TensorBase.h>
#include <c10/util/SmallVector.h>

#include <atomic>
#include <memory>
#include <string>
#include <vector>

namespace triton_ops {

// These three live in Python, as the structures of the same names in shared.py and reporting.py.
struct Counter {
  int64_t calls, bytes;
};

struct Kernel {
  int64_t ready;  // set last, by the thread that has compiled it
  const char *image, *name;
  int64_t threads, shared_bytes, pdl, parameters;
  void* function;
  int64_t load_error;
};

struct LaunchConfig;
struct Driver {
  int (*current_stream)(int32_t device, void** stream);
  int (*cuStreamIsCapturing)(void* stream, int* status);
  int (*cuCtxGetCurrent)(void** context);
  int (*cuCtxSetCurrent)(void* context);
  int (*cuDevicePrimaryCtxRetain)(void** context, int device);
  int (*cuModuleLoadData)(void** module, const void* image);
  int (*cuModuleGetFunction)(void** function, void* module, const char* name);
  int (*cuFuncSetAttribute)(void* function, int attribute, int value);
  int (*cuMemsetD8Async)(void* address, unsigned char value, size_t bytes, void* stream);
  int (*cuLaunchKernelEx)(const LaunchConfig* config, void* function, void** parameters, void** extra);
  int (*cuGetErrorString)(int error, const char** text);
};
extern Driver driver;

// A call's arguments in the order of its schema. A list is followed by its elements.
struct Leaf {
  enum Kind : uint8_t { kNone, kBool, kInt, kFloat, kText, kList, kTensor } kind;
  bool varies, written, is_size;  // as its Argument says
  int64_t bits;  // the value, or the length
  const void* data;  // the text, or the TensorBase

  const at::TensorBase& tensor() const { return *static_cast<const at::TensorBase*>(data); }
};
using Leaves = c10::SmallVector<Leaf, 16>;
using Results = c10::SmallVector<at::TensorBase, 3>;
using Registers = c10::SmallVector<int64_t, 384>;

struct Argument {
  bool varies;  // its numbers are only kernel arguments, so that the key holds just their kind
  bool is_size;  // its integers are inputs of a plan, as a tensor's sizes are
  bool written, is_tensor, is_float;
  size_t position;  // among the operands and params of our op
  void *name, *default_value;  // Python objects
};

enum Mode { kOff, kAuto, kAlways };  // as in launcher.py
enum Context { kRecording = 4, kAutocast = 8 };  // a planner gets them as further bits of the mode

// One overload, of aten's or of ours.
struct Route {
  std::string name, overload;
  std::vector<Argument> arguments;
  bool is_direct = false, has_autocast = false, records_itself = false, is_above_autograd = false;
  bool differentiates = false;  // it also takes the calls that record a gradient
  void* planner = nullptr;  // a Python function
  Counter *unkeyed = nullptr, *unplanned = nullptr;  // with the latter, aten may stand in for any call
  mutable std::atomic<int64_t> debt{0};  // for its plans, in calls
  std::atomic<int> mode{kOff};
};

// A plan, for all sizes that pass its guards. native/encode.py has the format.
struct Entry {
  enum Action : int64_t { kReplay, kPass, kCopyFirst, kInPython } action;
  Counter *counter, *while_compiling;
  int64_t registers, device_type, device_index;
  std::vector<int64_t> key, constants, limits, program, kernels, steps;
  uint64_t last_used = 0;

  explicit Entry(const int64_t* words);
  bool admits(const Leaves& leaves, Registers& registers, size_t inputs) const;
  bool is_compiled() const;
  bool is_capturing() const;
  bool load() const;
  void replay(const Leaves& leaves, Registers& registers, Results& results) const;
};
using EntryPointer = std::shared_ptr<Entry>;

struct Call {
  Leaves leaves;
  Registers registers;
  EntryPointer entry;
  Results results;
  int context = 0;  // for a route that differentiates
  int64_t bytes = 0;  // of its tensors
  Counter* why_not = nullptr;  // if it has no entry
};

inline void count(Counter* counter, int64_t bytes) {
  if (counter) {
    __atomic_fetch_add(&counter->calls, 1, __ATOMIC_RELAXED);
    __atomic_fetch_add(&counter->bytes, bytes, __ATOMIC_RELAXED);
  }
}

// cache.cpp
extern std::atomic<int64_t> settings;
extern size_t capacity;
extern thread_local bool is_planning;
bool find_entry(const Route& route, Call& call, bool may_plan);
bool serve(const Route& route, Call& call);
void clear_cache();
size_t cache_size();

// plan.cpp
int64_t torch_settings();

// dispatch.cpp
void install(Route& route, bool on_cpu);
void uninstall(Route& route);
bool is_plain(bool has_autocast, const Leaves& leaves);
bool is_watched();
enum class Autograd { kNone, kReverse, kForward };
Autograd autograd_of(const Leaves& leaves);
void throw_through_torch();
int64_t read_last(const at::TensorBase& buffer);

// module.cpp
EntryPointer ask_planner(const Route& route, int mode, const Leaves& leaves);
at::TensorBase run_in_python(const Entry& entry, const Leaves& leaves);
bool has_launch_listeners();

}  // namespace triton_ops
