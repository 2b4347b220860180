// Runs a plan: its program of integer instructions and guards, and then its allocations and launches.
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <c10/core/DefaultDtype.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/bit_cast.h>

#include <mutex>

#include "launcher.h"

namespace triton_ops {

Driver driver;

// As cuda.h declares them, which a machine without the toolkit lacks.
struct LaunchAttribute {
  int id, padding;
  alignas(8) int value[16];
};
struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

namespace {

constexpr int kProgrammaticStreamSerialization = 6, kMaxDynamicSharedBytes = 8, kOutOfMemory = 2;
constexpr int64_t kStaticSharedBytes = 48 << 10;

// In the order of `sizes.OPERATIONS`, and of the tables in encode.py.
enum Operation { kAdd, kSub, kMul, kDiv, kMod, kShift, kDistance, kBitLength, kDoubleBits, kEq, kNe, kLt, kLe };
enum Step { kNumber, kAllocate, kRun, kRead, kReturnBuffer, kReturnInput, kReturnNothing };
enum Word { kAsFloat, kAsInt, kAsBool };

std::vector<int64_t> take_list(const int64_t*& words) {
  const int64_t length = *words++;
  words += length;
  return {words - length, words};
}

// False also where Python's integers would have left 64 bits.
inline bool apply(int64_t operation, int64_t a, int64_t b, int64_t& result) {
  switch (operation) {
    case kAdd: return !__builtin_add_overflow(a, b, &result);
    case kSub: return !__builtin_sub_overflow(a, b, &result);
    case kMul: return !__builtin_mul_overflow(a, b, &result);
    case kDiv:
    case kMod: {
      if (b > 0 && !(b & (b - 1))) {  // as most are: alignments and blocks
        return result = operation == kDiv ? a >> __builtin_ctzll(b) : a & (b - 1), true;
      }
      if (b == 0 || a == INT64_MIN) {
        return false;
      }
      const bool rounds_up = a % b != 0 && (a < 0) != (b < 0);
      return result = operation == kDiv ? a / b - rounds_up : a % b + (rounds_up ? b : 0), true;
    }
    case kShift: return b >= 0 && b < 63 && !__builtin_mul_overflow(a, int64_t(1) << b, &result);
    case kDistance: return !__builtin_sub_overflow(std::max(a, b), std::min(a, b), &result);
    case kBitLength: return result = a ? 64 - __builtin_clzll(a < 0 ? -uint64_t(a) : a) : 0, true;
    case kDoubleBits: return result = c10::bit_cast<int64_t>(double(a)), true;
    case kEq: return a == b;
    case kNe: return a != b;
    case kLt: return a < b;
    default: return a <= b;
  }
}

template <typename T>
int64_t as_word(T value, int64_t word) {
  return word == kAsFloat ? c10::bit_cast<int64_t>(double(value)) : word == kAsBool ? value != 0 : int64_t(value);
}

int64_t word_of(const Leaf& leaf, int64_t word) {
  if (leaf.kind != Leaf::kTensor) {
    return leaf.kind == Leaf::kFloat ? as_word(c10::bit_cast<double>(leaf.bits), word) : as_word(leaf.bits, word);
  }
  const void* at = leaf.tensor().const_data_ptr();
  switch (leaf.tensor().scalar_type()) {
    case c10::kBool: return as_word(*static_cast<const uint8_t*>(at) != 0, word);
    case c10::kByte: return as_word(*static_cast<const uint8_t*>(at), word);
    case c10::kChar: return as_word(*static_cast<const int8_t*>(at), word);
    case c10::kShort: return as_word(*static_cast<const int16_t*>(at), word);
    case c10::kInt: return as_word(*static_cast<const int32_t*>(at), word);
    case c10::kLong: return as_word(*static_cast<const int64_t*>(at), word);
    case c10::kHalf: return as_word(float(*static_cast<const c10::Half*>(at)), word);
    case c10::kBFloat16: return as_word(float(*static_cast<const c10::BFloat16*>(at)), word);
    case c10::kFloat: return as_word(*static_cast<const float*>(at), word);
    default: return as_word(*leaf.tensor().const_data_ptr<double>(), word);
  }
}

void check(int status, const char* what) {
  if (C10_UNLIKELY(status)) {
    const char* text = "unknown";
    driver.cuGetErrorString(status, &text);
    TORCH_CHECK(false, "CUDA error: ", text, " (in ", what, ")");
  }
}

// Makes a plan's device current. Its context is not, on a thread that has yet to call CUDA's runtime.
struct OnDevice {
  c10::Device device;
  c10::DeviceGuard guard;
  void* stream = nullptr;

  explicit OnDevice(const Entry& entry)
      : device(c10::DeviceType(entry.device_type), c10::DeviceIndex(entry.device_index)), guard(device) {
    void* context = nullptr;
    check(driver.cuCtxGetCurrent(&context), "cuCtxGetCurrent");
    if (!context) {
      check(driver.cuDevicePrimaryCtxRetain(&context, device.index()), "cuDevicePrimaryCtxRetain");
      check(driver.cuCtxSetCurrent(context), "cuCtxSetCurrent");
    }
    TORCH_CHECK(!driver.current_stream(device.index(), &stream), "triton_ops: no current stream");
  }
};

void load_kernel(Kernel& kernel) {
  static std::mutex mutex;
  const std::lock_guard<std::mutex> lock(mutex);
  if (kernel.function || kernel.load_error) {
    return;
  }
  void *module = nullptr, *function = nullptr;
  int status = driver.cuModuleLoadData(&module, kernel.image);
  status = status ? status : driver.cuModuleGetFunction(&function, module, kernel.name);
  if (!status && kernel.shared_bytes > kStaticSharedBytes) {
    status = driver.cuFuncSetAttribute(function, kMaxDynamicSharedBytes, kernel.shared_bytes);
  }
  TORCH_CHECK_WITH(OutOfMemoryError, status != kOutOfMemory, "CUDA out of memory while loading ", kernel.name);
  kernel.load_error = status;
  __atomic_store_n(&kernel.function, status ? nullptr : function, __ATOMIC_RELEASE);
}

at::TensorBase allocate(c10::Device device, c10::IntArrayRef sizes, c10::IntArrayRef strides, int64_t dtype) {
  const bool is_cuda = device.is_cuda();
  // The hooks know of an allocator that the user has plugged in.
  auto* allocator = is_cuda ? at::detail::getCUDAHooks().getCUDADeviceAllocator() : c10::GetAllocator(c10::kCPU);
  const c10::DispatchKeySet keys(is_cuda ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU);
  return at::detail::empty_strided_generic(sizes, strides, allocator, keys, c10::ScalarType(dtype));
}

void launch(const Kernel& kernel, int64_t programs, c10::IntArrayRef slots, Registers& registers, void* stream) {
  TORCH_CHECK(programs <= INT32_MAX, "triton_ops: ", kernel.name, " needs more programs than a grid has");
  // The driver reads as many bytes as a parameter has, and the low ones come first.
  static int64_t null = 0;
  c10::SmallVector<void*, 64> parameters(std::max<size_t>(kernel.parameters, slots.size()), &null);
  for (size_t k = 0; k < slots.size(); k++) {
    parameters[k] = &registers[slots[k]];
  }
  LaunchAttribute overlap{kProgrammaticStreamSerialization, 0, {1}};
  const LaunchConfig config{{unsigned(programs), 1, 1}, {unsigned(kernel.threads), 1, 1},
                            unsigned(kernel.shared_bytes), stream, &overlap, unsigned(kernel.pdl)};
  if (programs) {
    check(driver.cuLaunchKernelEx(&config, kernel.function, parameters.data(), nullptr), kernel.name);
  }
}

}  // namespace

int64_t torch_settings() {
  const int64_t dtype = int64_t(c10::get_default_dtype_as_scalartype());
  return dtype << 2 | at::globalContext().deterministicAlgorithms() << 1 | c10::InferenceMode::is_enabled();
}

Entry::Entry(const int64_t* words)
    : action(Action(words[0])),
      counter(reinterpret_cast<Counter*>(words[1])),
      while_compiling(reinterpret_cast<Counter*>(words[2])),
      registers(words[3]),
      device_type(words[4]),
      device_index(words[5]) {
  words += 6;
  for (auto* list : {&constants, &limits, &program, &kernels, &steps}) {
    *list = take_list(words);
  }
}

bool Entry::admits(const Leaves& leaves, Registers& given, size_t inputs) const {
  for (size_t k = 0; k < limits.size(); k += 3) {
    const Leaf& leaf = leaves[limits[k]];
    const auto real = c10::bit_cast<double, int64_t>;
    if (leaf.kind == Leaf::kFloat ? real(leaf.bits) < real(limits[k + 1]) || real(leaf.bits) > real(limits[k + 2])
                                  : leaf.bits < limits[k + 1] || leaf.bits > limits[k + 2]) {
      return false;
    }
  }
  given.resize_for_overwrite(registers);
  int64_t* values = given.data();
  std::copy(constants.begin(), constants.end(), values + inputs);
  for (const int64_t *at = program.data(), *end = at + program.size(); at != end; at += 4) {
    if (!apply(at[0], values[at[1]], values[at[2]], values[at[3]])) {
      return false;
    }
  }
  return true;
}

bool Entry::is_compiled() const {
  return std::all_of(kernels.begin(), kernels.end(), [](int64_t kernel) {
    return __atomic_load_n(&reinterpret_cast<Kernel*>(kernel)->ready, __ATOMIC_ACQUIRE);
  });
}

bool Entry::is_capturing() const {
  int status = 0;
  return !driver.cuStreamIsCapturing(OnDevice(*this).stream, &status) && status;
}

bool Entry::load() const {
  return std::all_of(kernels.begin(), kernels.end(), [this](int64_t address) {
    auto& kernel = *reinterpret_cast<Kernel*>(address);
    if (!__atomic_load_n(&kernel.function, __ATOMIC_ACQUIRE)) {
      const OnDevice on_device(*this);
      load_kernel(kernel);
    }
    return kernel.function != nullptr;
  });
}

void Entry::replay(const Leaves& leaves, Registers& values, Results& results) const {
  const OnDevice on(*this);
  c10::SmallVector<at::TensorBase, 8> buffers;
  for (const int64_t *at = steps.data(), *end = at + steps.size(); at != end; at += 2 + at[1]) {
    const c10::IntArrayRef args(at + 2, at[1]);
    switch (at[0]) {
      case kNumber:  // register, leaf, word
        values[args[0]] = word_of(leaves[args[1]], args[2]);
        break;
      case kAllocate: {  // register, dtype, whether it is zeroed, sizes, strides
        c10::SmallVector<int64_t, 16> layout;
        for (const int64_t each : args.slice(3)) {
          layout.push_back(values[each]);
        }
        const size_t rank = layout.size() / 2;
        buffers.push_back(allocate(on.device, {layout.data(), rank}, {layout.data() + rank, rank}, args[1]));
        void* address = buffers.back().mutable_data_ptr();
        values[args[0]] = reinterpret_cast<int64_t>(address);
        if (args[2]) {
          check(driver.cuMemsetD8Async(address, 0, buffers.back().nbytes(), on.stream), "cuMemsetD8Async");
        }
        break;
      }
      case kRun:  // kernel, programs, slots
        launch(*reinterpret_cast<const Kernel*>(args[0]), values[args[1]], args.slice(2), values, on.stream);
        break;
      case kRead:  // register, buffer
        values[args[0]] = read_last(buffers[args[1]]);
        break;
      case kReturnBuffer: results.push_back(std::move(buffers[args[0]])); break;
      case kReturnInput: results.push_back(leaves[args[0]].tensor()); break;
      default: results.emplace_back();
    }
  }
}

}  // namespace triton_ops
