// Builds a call's key, and finds its plan.
//
// The key holds all that a planner may look at, but for addresses, sizes and strides above 1. Those are the
// inputs of a plan's program, whose guards say whether the plan serves them. Overlap is among the guards.
#include <c10/util/bit_cast.h>

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <mutex>
#include <unordered_map>
#include <unordered_set>

#include "launcher.h"

namespace triton_ops {

std::atomic<int64_t> settings{0};
size_t capacity = 0;
thread_local bool is_planning = false;

namespace {

using Key = c10::SmallVector<int64_t, 48>;

constexpr size_t kMostForOneKey = 64;  // they are tried in turn

// A plan takes as long to make as some hundred calls. Where aten gives the same bits, a route whose calls keep
// needing new ones gets one for every so many calls, after a number to start with. A large call counts as
// several: the host plans while the GPU works, and our kernel saves in proportion to the bytes.
constexpr int64_t kCallsPerPlan = 2048, kPlansOnCredit = 64, kBytesPerCall = 64 << 10;

// Never destroyed: other threads may still make calls while the process ends.
auto& mutex = *new std::mutex;
auto& buckets = *new std::unordered_map<uint64_t, std::vector<EntryPointer>>;
auto& debtors = *new std::unordered_set<const Route*>;
size_t entries = 0;
uint64_t ticks = 0;

// As `dtypes.kind_of_number` and the ops' checks tell numbers apart.
int64_t kind_of_number(const Leaf& leaf) {
  if (leaf.kind != Leaf::kFloat) {
    return leaf.bits == 1;
  }
  const double size = std::fabs(c10::bit_cast<double>(leaf.bits));
  return !std::isfinite(size) ? 2 : size > FLT_MAX || (size > 0 && size < FLT_MIN);
}

bool add_tensor(const Leaf& leaf, Key& key, Call& call) {
  c10::TensorImpl* x = leaf.tensor().unsafeGetTensorImpl();
  if (!x->has_storage() || x->has_symbolic_sizes_strides() || leaf.tensor().is_nested() ||
      x->layout() != c10::kStrided || x->key_set().has(c10::DispatchKey::Python) ||
      (x->numel() && !x->storage().data())) {
    return false;
  }
  const auto sizes = x->sizes(), strides = x->strides();
  const int64_t index = uint8_t(x->device().index()), rank = sizes.size();
  key.append({int64_t(x->key_set().raw_repr()), int64_t(leaf.tensor().scalar_type()) | index << 8 | rank << 16});
  // Only a tensor that is written stops sharing its memory with a lazy clone.
  call.registers.push_back(reinterpret_cast<int64_t>(leaf.written ? x->mutable_data() : x->data()));
  call.registers.append(sizes.begin(), sizes.end());
  call.registers.append(strides.begin(), strides.end());
  for (int64_t dim = 0; dim < rank; dim++) {
    if (strides[dim] < 0) {
      return false;
    }
    if (dim % 15 == 0) {
      key.push_back(0);
    }
    key.back() = key.back() << 4 | std::min<int64_t>(sizes[dim], 2) << 2 | std::min<int64_t>(strides[dim], 2);
  }
  call.bytes += x->numel() * x->itemsize();
  return true;
}

bool build_key(Key& key, Call& call) {
  for (const Leaf& leaf : call.leaves) {
    key.push_back(leaf.kind);
    if (leaf.kind == Leaf::kTensor) {
      if (!add_tensor(leaf, key, call)) {
        return false;
      }
    } else if (leaf.kind == Leaf::kText) {
      key.push_back(leaf.bits);
      key.append(static_cast<const char*>(leaf.data), static_cast<const char*>(leaf.data) + leaf.bits);
    } else if (leaf.kind == Leaf::kInt && leaf.is_size) {
      key.push_back(std::min<int64_t>(leaf.bits, 2));
      call.registers.push_back(leaf.bits);
    } else {
      key.push_back(leaf.varies && leaf.kind != Leaf::kList ? kind_of_number(leaf) : leaf.bits);
    }
  }
  return true;
}

uint64_t hash_of(const Key& key) {
  uint64_t hash = 0;
  for (const uint64_t word : key) {
    hash = ((hash << 5 | hash >> 59) ^ word) * 0x9E3779B97F4A7C15;
  }
  return hash;
}

EntryPointer look_up(const Key& key, uint64_t hash, Call& call, size_t inputs) {
  const std::lock_guard<std::mutex> lock(mutex);
  const auto found = buckets.find(hash);
  if (found == buckets.end()) {
    return nullptr;
  }
  auto& bucket = found->second;
  for (auto each = bucket.begin(); each != bucket.end(); ++each) {
    Entry& entry = **each;
    if (std::equal(key.begin(), key.end(), entry.key.begin(), entry.key.end()) &&
        entry.admits(call.leaves, call.registers, inputs)) {
      entry.last_used = ++ticks;
      std::rotate(bucket.begin(), each, each + 1);
      return bucket.front();
    }
  }
  return nullptr;
}

void drop_last_of(uint64_t hash) {
  auto& bucket = buckets.at(hash);
  bucket.pop_back(), entries--;
  if (bucket.empty()) {
    buckets.erase(hash);
  }
}

void keep(uint64_t hash, const EntryPointer& entry) {
  const std::lock_guard<std::mutex> lock(mutex);
  auto& bucket = buckets[hash];
  entry->last_used = ++ticks;
  bucket.insert(bucket.begin(), entry), entries++;
  if (bucket.size() > kMostForOneKey) {
    drop_last_of(hash);
  }
  while (entries > capacity) {
    drop_last_of(std::min_element(buckets.begin(), buckets.end(), [](const auto& a, const auto& b) {
      return a.second.back()->last_used < b.second.back()->last_used;
    })->first);
  }
}

// A graph would keep aten for good, and a kernel that fails to load needs another plan.
bool is_stale(const Entry& entry) {
  return entry.action == Entry::kReplay && (entry.is_compiled() ? !entry.load() : entry.is_capturing());
}

// Threads may lose each other's repayments, which is cheaper than an atomic subtraction on each call.
void repay(const Route& route, int64_t bytes) {
  const int64_t left = route.debt.load(std::memory_order_relaxed) - 1 - bytes / kBytesPerCall;
  route.debt.store(std::max<int64_t>(left, 0), std::memory_order_relaxed);
}

bool can_afford_a_plan(const Route& route) {
  if (route.debt > kCallsPerPlan * (kPlansOnCredit - 1)) {
    return false;
  }
  const std::lock_guard<std::mutex> lock(mutex);
  debtors.insert(&route), route.debt += kCallsPerPlan;
  return true;
}

}  // namespace

bool find_entry(const Route& route, Call& call, bool may_plan) {
  const int mode = route.mode.load(std::memory_order_relaxed);
  const int64_t ours = settings.load();
  Key key{reinterpret_cast<int64_t>(&route), mode | call.context | ours << 8 | torch_settings() << 32};
  if (!mode || !build_key(key, call)) {
    return false;
  }
  const uint64_t hash = hash_of(key);
  const size_t inputs = call.registers.size();
  call.entry = look_up(key, hash, call, inputs);
  if (route.unplanned && mode == kAuto) {
    repay(route, call.bytes);
    if (!call.entry && !can_afford_a_plan(route)) {
      return call.why_not = route.unplanned, false;
    }
  }
  for (int tries = 0; !call.entry || is_stale(*call.entry); tries++) {
    call.entry = may_plan && tries < 2 ? ask_planner(route, mode | call.context, call.leaves) : nullptr;
    if (!call.entry || !call.entry->admits(call.leaves, call.registers, inputs)) {
      return false;
    }
    if (settings.load() == ours) {  // or another thread has changed a flag under the planner
      call.entry->key.assign(key.begin(), key.end());
      keep(hash, call.entry);
    }
  }
  return true;
}

bool serve(const Route& route, Call& call) {
  if (call.entry->action != Entry::kReplay || !call.entry->is_compiled() || !call.entry->load()) {
    return false;
  }
  for (const Leaf& leaf : call.leaves) {
    if (route.is_above_autograd && leaf.written && leaf.kind == Leaf::kTensor && !leaf.tensor().is_inference()) {
      leaf.tensor().unsafeGetTensorImpl()->bump_version();  // otherwise a kernel above ours does
    }
  }
  call.entry->replay(call.leaves, call.registers, call.results);
  for (const auto& result : call.results) {
    call.bytes += result.defined() ? result.nbytes() : 0;
  }
  count(call.entry->counter, call.bytes);
  return true;
}

void clear_cache() {
  const std::lock_guard<std::mutex> lock(mutex);
  buckets.clear(), entries = 0;
  for (const Route* route : debtors) {
    route->debt = 0;
  }
}

size_t cache_size() {
  const std::lock_guard<std::mutex> lock(mutex);
  return entries;
}

}  // namespace triton_ops
