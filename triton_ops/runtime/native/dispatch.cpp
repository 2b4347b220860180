// The launcher as a kernel in torch's dispatcher: in the place of aten's, and of our own Python ones.
//
// The dispatcher's table has no lock. So our kernels are plain functions, which a thread can call safely even as
// they are put there, and they find their state by the operator. They are switched off by their route's mode.
#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/GradMode.h>
#include <c10/util/bit_cast.h>

#include <mutex>

#include "launcher.h"

namespace triton_ops {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;

enum Level { kDevice, kAutograd };

struct Installed {
  std::atomic<Route*> route;
  const void* op;
  bool on_cpu;
  std::atomic<const c10::SafeKernelFunction*> previous[2];  // never freed: a call may be inside one
  std::vector<c10::RegistrationHandleRAII> handles;
  std::string registrations;  // when `previous` was taken, which leaks a little each time
};

constexpr size_t kSlots = 8191;
std::atomic<Installed*> table[kSlots];
size_t occupied = 0;
std::mutex installing;

std::atomic<Installed*>& slot_of(const c10::OperatorHandle& op) {
  const void* identity = &op.operator_name();
  for (size_t k = reinterpret_cast<size_t>(identity) % kSlots;; k = (k + 1) % kSlots) {
    const Installed* found = table[k].load(std::memory_order_acquire);
    if (!found || found->op == identity) {
      return table[k];
    }
  }
}

bool add_leaves(const c10::IValue& x, const Argument& argument, Leaves& leaves) {
  const auto add = [&](Leaf::Kind kind, int64_t bits, const void* data = nullptr) {
    return leaves.push_back({kind, argument.varies, argument.written, argument.is_size, bits, data}), true;
  };
  if (x.isTensor()) {
    const at::TensorBase& tensor = x.toTensor();
    if (!tensor.defined() || !tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
      return add(tensor.defined() ? Leaf::kTensor : Leaf::kNone, 0, &tensor);
    }
    switch (const void* at = tensor.is_cpu() ? tensor.const_data_ptr() : nullptr; at ? tensor.scalar_type() : c10::kHalf) {
      case c10::kDouble: return add(Leaf::kFloat, c10::bit_cast<int64_t>(*static_cast<const double*>(at)));
      case c10::kLong: return add(Leaf::kInt, *static_cast<const int64_t*>(at));
      case c10::kBool: return add(Leaf::kBool, *static_cast<const bool*>(at));
      default: return false;
    }
  }
  if (x.isList()) {
    const auto items = x.toListRef();
    return add(Leaf::kList, items.size()) &&
        std::all_of(items.begin(), items.end(), [&](auto& item) { return add_leaves(item, argument, leaves); });
  }
  if (x.isString()) {
    return add(Leaf::kText, x.toStringRef().size(), x.toStringRef().data());
  }
  return x.isInt()   ? add(Leaf::kInt, x.toInt())
      : x.isDouble() ? add(Leaf::kFloat, c10::bit_cast<int64_t>(x.toDouble()))
      : x.isBool()   ? add(Leaf::kBool, x.toBool())
                     : x.isNone() && add(Leaf::kNone, 0);
}

bool read_stack(const Route& route, const torch::jit::Stack& stack, Leaves& leaves) {
  const c10::IValue* given = stack.data() + stack.size() - route.arguments.size();
  return std::all_of(route.arguments.begin(), route.arguments.end(), [&](const Argument& argument) {
    return add_leaves(*given++, argument, leaves);
  });
}

void call_previous(Installed& installed, Level level, const c10::OperatorHandle& op, DispatchKeySet keys,
                   torch::jit::Stack* stack) {
  try {
    return installed.previous[level].load(std::memory_order_acquire)->callBoxed(op, keys, stack);
  } catch (const c10::Error& error) {
    if (error.msg().rfind("SafeKernelFunction has been invalidated", 0) != 0) {
      throw;
    }
  }
  // It was another library's, which has since taken it back, and may have put one of the same name in its place.
  uninstall(*installed.route);
  {
    const std::lock_guard<std::mutex> lock(installing);
    installed.registrations.clear();
  }
  install(*installed.route, installed.on_cpu);
  installed.previous[level].load(std::memory_order_acquire)->callBoxed(op, keys, stack);
}

bool may_take(const Route& route, Level level, Call& call) {
  if (level == kAutograd && !is_plain(route.has_autocast, call.leaves)) {
    return false;
  }
  const Autograd autograd = level == kAutograd ? autograd_of(call.leaves) : Autograd::kNone;
  if (route.differentiates) {
    call.context = (autograd == Autograd::kReverse ? kRecording : 0) |
        (c10::impl::tls_is_dispatch_key_excluded(DispatchKey::AutocastCUDA) ? 0 : kAutocast);
  }
  return autograd == Autograd::kNone || (call.context & kRecording);
}

template <Level level>
void kernel(const c10::OperatorHandle& op, DispatchKeySet keys, torch::jit::Stack* stack) {
  Installed& installed = *slot_of(op).load(std::memory_order_acquire);
  const Route& route = *installed.route;
  if (!route.mode.load(std::memory_order_relaxed) || is_planning || (route.is_direct && has_launch_listeners())) {
    return call_previous(installed, level, op, keys, stack);
  }
  Call call;
  call.why_not = route.unkeyed;
  const bool found =
      read_stack(route, *stack, call.leaves) && may_take(route, level, call) && find_entry(route, call, true);
  if (found && call.entry->action == Entry::kInPython) {
    if (at::TensorBase result = run_in_python(*call.entry, call.leaves); result.defined()) {
      call.results.push_back(std::move(result));
    }
  }
  if (!call.results.empty() || (found && serve(route, call))) {
    torch::jit::drop(*stack, route.arguments.size());
    for (auto& result : call.results) {
      stack->emplace_back(std::move(result));
    }
    return;
  }
  if (found && call.entry->action == Entry::kCopyFirst) {
    c10::IValue& input = torch::jit::peek(*stack, call.entry->steps[0], route.arguments.size());
    count(call.entry->counter, 2 * input.toTensor().nbytes());
    input = input.toTensor().clone();
    return kernel<level>(op, keys, stack);
  }
  const size_t first_result = stack->size() - route.arguments.size();
  call_previous(installed, level, op, keys, stack);
  for (size_t k = first_result; k < stack->size(); k++) {
    const c10::IValue& result = (*stack)[k];
    call.bytes += call.bytes && result.isTensor() && result.toTensor().has_storage() ? result.toTensor().nbytes() : 0;
  }
  const bool is_compiling = found && call.entry->action == Entry::kReplay;
  count(is_compiling ? call.entry->while_compiling : found ? call.entry->counter : call.why_not, call.bytes);
}

struct Silence : c10::WarningHandler {
  void process(const c10::Warning&) override {}  // that a kernel is overridden
};

}  // namespace

void install(Route& route, bool on_cpu) {
  const std::lock_guard<std::mutex> lock(installing);
  auto& dispatcher = c10::Dispatcher::singleton();
  const auto op = dispatcher.findSchemaOrThrow(route.name.c_str(), route.overload.c_str());
  auto& slot = slot_of(op);
  if (!slot) {
    if (++occupied > kSlots / 2) {  // so many ops of users' own keep their Python kernels
      return;
    }
    slot = new Installed{&route, &op.operator_name(), on_cpu, {}, {}, {}};
  }
  Installed& installed = *slot;
  if (!installed.handles.empty()) {
    return;
  }
  installed.route = &route;  // a user may have defined the op again
  const std::string before = std::exchange(installed.registrations, op.dumpState());
  Silence silence;
  const c10::WarningUtils::WarningHandlerGuard guard(&silence);
  const auto put = [&](Level level, DispatchKey key, c10::KernelFunction function) {
    if (before != installed.registrations) {
      installed.previous[level] = new c10::SafeKernelFunction(op.getComputedKernelForDispatchKey(key));
    }
    installed.handles.push_back(
        dispatcher.registerImpl(op.operator_name(), key, std::move(function), std::nullopt, nullptr, "triton_ops"));
  };
  // This one is the first to come and the last to go: beside a device's kernel, a composite has no derivative.
  if (route.is_above_autograd) {
    put(kAutograd, on_cpu ? DispatchKey::AutogradCPU : DispatchKey::AutogradCUDA,
        c10::KernelFunction::makeFromBoxedFunction<&kernel<kAutograd>>());
  }
  put(kDevice, on_cpu ? DispatchKey::CPU : DispatchKey::CUDA,
      c10::KernelFunction::makeFromBoxedFunction<&kernel<kDevice>>());
}

void uninstall(Route& route) {
  const std::lock_guard<std::mutex> lock(installing);
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(route.name.c_str(), route.overload.c_str());
  for (Installed* installed = slot_of(op); installed && !installed->handles.empty();) {
    installed->handles.pop_back();
  }
}

// Whether no mode, transform or lazy view has a say between autograd and the device.
bool is_plain(bool has_autocast, const Leaves& leaves) {
  const auto local = c10::impl::tls_local_dispatch_key_set();
  DispatchKeySet keys = local.included_;
  for (const Leaf& leaf : leaves) {
    keys = leaf.kind == Leaf::kTensor ? keys | leaf.tensor().key_set() : keys;
  }
  constexpr DispatchKeySet idle{DispatchKey::CPU, DispatchKey::CUDA, DispatchKey::AutogradCPU,
                                DispatchKey::ADInplaceOrView, DispatchKey::BackendSelect};
  constexpr DispatchKeySet casts{DispatchKey::AutocastCPU, DispatchKey::AutocastCUDA};
  const DispatchKeySet allowed = has_autocast ? idle : idle | casts;
  return !((keys - local.excluded_).raw_repr() & ~allowed.raw_repr());
}

// Whether a call must go through the dispatcher to be seen.
bool is_watched() {
  return at::impl::torch_function_mode_enabled() || at::hasCallbacks() || has_launch_listeners();
}

Autograd autograd_of(const Leaves& leaves) {
  Autograd found = Autograd::kNone;
  if (c10::impl::tls_is_dispatch_key_excluded(DispatchKey::AutogradFunctionality)) {
    return found;
  }
  for (const Leaf& leaf : leaves) {
    const c10::TensorImpl* x = leaf.kind == Leaf::kTensor ? leaf.tensor().unsafeGetTensorImpl() : nullptr;
    if (x && x->autograd_meta()) {
      if (x->_fw_grad(0, leaf.tensor()).defined()) {
        return Autograd::kForward;
      }
      found = x->requires_grad() && c10::GradMode::is_enabled() ? Autograd::kReverse : found;
    }
  }
  return found;
}

// Only torch's own exception carries a Python error up the dispatcher, and its header is slow to compile. So we
// call an op whose Python kernel raises the error.
void throw_through_torch() {
  const c10::impl::ExcludeDispatchKeyGuard unseen{DispatchKey::Python};
  torch::jit::Stack nothing;
  c10::Dispatcher::singleton().findSchemaOrThrow("triton_ops_launcher::rethrow", "").callBoxed(nothing);
}

int64_t read_last(const at::TensorBase& buffer) {
  return at::Tensor(buffer).select(0, -1).item<int64_t>();
}

}  // namespace triton_ops
