// A CUDA device for a CPU-only torch. Its tensors have torch's real CUDA dispatch key, and lie in host memory.
// Every operator runs its CPU kernel. __init__.py says what is modelled.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>
#include <torch/library.h>

#include <cstring>
#include <deque>
#include <iostream>
#include <mutex>
#include <set>
#include <thread>

namespace {
using namespace c10;
using at::Tensor;
using Clock = std::chrono::steady_clock;
using Lock = std::lock_guard<std::recursive_mutex>;
using Stack = torch::jit::Stack;

constexpr int MOST_DEVICES = 8;
constexpr int64_t BLOCK = 512;  // the caching allocator rounds every size up to this

struct Collective {
  intrusive_ptr<c10d::Work> work;
  std::set<const void*> storages;
  Clock::time_point deadline;
};

// One stream serves all devices, since a rank uses only one. It is never destroyed: tensors outlive static objects.
struct State {
  std::recursive_mutex mutex;
  std::deque<std::function<bool()>> stream;  // each entry returns whether it is done
  std::vector<Collective> in_flight;
  std::vector<std::pair<Tensor, Tensor>> undelivered;  // the target and the value of each non-blocking download
  std::set<const void*> pinned;
  std::vector<at::Generator> generators;
  bool faulted = false;  // a kernel has failed
  bool dead = false;     // and the host has heard of it
  bool warns_on_sync = false;
  int64_t cap = 0, allocated[MOST_DEVICES] = {}, peak[MOST_DEVICES] = {};
}& state = *new State;

thread_local DeviceIndex current = 0;

// The stream

void fail_if_dead() {
  if (state.dead)
    throw AcceleratorError(
        {__func__, __FILE__, __LINE__}, 710,
        "CUDA error: device-side assert triggered\nCUDA kernel errors might be asynchronously reported at some other "
        "API call, so the stacktrace below might be incorrect.\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1\n"
        "Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.\n");
}

bool advance() {  // returns whether the stream is empty
  Lock lock(state.mutex);
  while (!state.stream.empty() && state.stream.front()()) state.stream.pop_front();
  return state.stream.empty();
}

void drain() {  // it spins, as CUDA does
  while (!advance()) std::this_thread::yield();
}

void deliver() {
  Lock lock(state.mutex);
  for (auto& [target, value] : state.undelivered) target.copy_(value);
  state.undelivered.clear();
}

void synchronize() {
  if (!state.faulted) drain();
  if (state.faulted && std::getenv("SIMULATED_WATCHDOG")) {  // NCCL's thread has polled the GPU before the host did
    std::cerr << "terminate called after throwing an instance of 'c10::DistBackendError'\n  what():  [PG ID 0] Process "
                 "group watchdog thread terminated with exception: CUDA error: an illegal memory access was encountered\n"
                 "CUDA kernel errors might be asynchronously reported at some other API call.\nFor debugging consider "
                 "passing CUDA_LAUNCH_BLOCKING=1\n\nException raised from c10_cuda_check_implementation:\n";
    for (int frame = 0; frame < 16; frame++) std::cerr << "frame #" << frame << ": <unknown function>\n";
    std::abort();
  }
  state.dead = state.faulted;
  fail_if_dead();
  deliver();
}

// Make the stream wait for each collective that is `wanted`. As with NCCL, one that a peer has left never ends,
// and after the group's timeout the process aborts.
void await(const std::function<bool(const Collective&)>& wanted) {
  Lock lock(state.mutex);
  std::erase_if(state.in_flight, [&](const Collective& each) {
    if (each.work->isCompleted() && !each.work->exception()) return true;
    if (!wanted(each)) return false;
    state.stream.push_back([each] {
      if (each.work->isCompleted() && !each.work->exception()) return true;
      if (Clock::now() < each.deadline) return false;
      std::cerr << "terminate called after throwing an instance of 'c10::DistBackendError'\n  what():  [PG ID 0] "
                   "Process group watchdog thread terminated with exception: Watchdog caught collective operation "
                   "timeout: WorkNCCL ran out of time.\nException raised from checkTimeout (most recent call first):\n";
      for (int frame = 0; frame < 16; frame++) std::cerr << "frame #" << frame << ": <unknown function>\n";
      std::abort();
    });
    return true;
  });
}

// Memory

// Work on the stream keeps `bytes` alive, and not the block, so that memory counts as free when the host frees it.
struct Block {
  std::shared_ptr<void> bytes;
  int64_t size;
  DeviceIndex device;
};

struct DeviceAllocator final : Allocator {
  DataPtr allocate(size_t bytes) override {
    Lock lock(state.mutex);
    const int64_t size = (bytes + BLOCK - 1) / BLOCK * BLOCK;
    if (state.cap && state.allocated[current] + size > state.cap)
      C10_THROW_ERROR(OutOfMemoryError, str("CUDA out of memory. Tried to allocate ", size, " bytes."));
    state.peak[current] = std::max(state.peak[current], state.allocated[current] += size);
    auto* block = new Block{{alloc_cpu(bytes), free_cpu}, size, current};
    return {block->bytes.get(), block, release, Device(kCUDA, current)};
  }
  static void release(void* context) {
    std::unique_ptr<Block> block(static_cast<Block*>(context));
    Lock lock(state.mutex);
    state.allocated[block->device] -= block->size;
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
} device_allocator;
REGISTER_ALLOCATOR(kCUDA, &device_allocator)

struct PinnedAllocator final : Allocator {
  DataPtr allocate(size_t bytes) override {
    Lock lock(state.mutex);
    void* data = alloc_cpu(bytes);
    state.pinned.insert(data);
    return {data, data, release, kCPU};
  }
  static void release(void* data) {
    Lock lock(state.mutex);
    state.pinned.erase(data);
    free_cpu(data);
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
} pinned_allocator;

bool is_pinned(const void* data) {
  Lock lock(state.mutex);
  return state.pinned.count(data);
}

Tensor shaped_like(const Tensor& model, Storage storage, DispatchKey key) {
  auto tensor = at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(key), model.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(), model.storage_offset());
  return tensor;
}

Tensor on_host(const Tensor& tensor) {  // a CPU tensor that shares its memory
  if (!tensor.is_cuda()) return tensor;
  using Owner = std::shared_ptr<void>;
  auto* block = static_cast<Block*>(tensor.storage().data_ptr().get_context());
  auto* owner = new Owner(block ? block->bytes : nullptr);
  DataPtr data(owner->get(), owner, [](void* context) { delete static_cast<Owner*>(context); }, kCPU);
  Storage storage({}, tensor.storage().nbytes(), std::move(data), GetCPUAllocator(), true);
  return shaped_like(tensor, std::move(storage), DispatchKey::CPU);
}

Tensor on_device(const Tensor& tensor) {  // a copy on the current device
  const size_t bytes = tensor.storage().nbytes();
  Storage storage({}, bytes, &device_allocator, true);
  if (bytes) std::memcpy(storage.mutable_data(), tensor.storage().data(), bytes);
  return shaped_like(tensor, std::move(storage), DispatchKey::CUDA);
}

Tensor empty(IntArrayRef size, std::optional<ScalarType> type, std::optional<Layout>, std::optional<Device> device,
             std::optional<bool>, std::optional<MemoryFormat> format) {
  OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, &device_allocator, DispatchKeySet(DispatchKey::CUDA), dtype_or_default(type), format);
}

Tensor empty_strided(IntArrayRef size, IntArrayRef stride, std::optional<ScalarType> type, std::optional<Layout>,
                     std::optional<Device> device, std::optional<bool>) {
  OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(size, stride, &device_allocator, DispatchKeySet(DispatchKey::CUDA), dtype_or_default(type));
}

// Kernels

at::Generator generator(int64_t device) {
  Lock lock(state.mutex);
  while (state.generators.size() < MOST_DEVICES) state.generators.push_back(at::detail::createCPUGenerator());
  return state.generators[device];
}

struct DrawingOnDevice {  // while this lives, CPU kernels draw from the device's generator
  at::Generator host = at::detail::getDefaultCPUGenerator(), device = generator(current);
  Tensor host_state = host.get_state();
  DrawingOnDevice() { host.set_state(device.get_state()); }
  ~DrawingOnDevice() {
    device.set_state(host.get_state());
    host.set_state(host_state);
  }
};

using Names = const std::set<std::string>;
Names VIEWS{"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "set_", "is_set_to", "resize_"};
Names READING{"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "unique_consecutive", "bincount"};
Names TAKING_HOST_TENSORS{"copy_", "index", "_index_put_impl_", "_ctc_loss", "_ctc_loss_backward"};
Names ASSERTING{"index", "index_select", "gather"};

IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(change(value.toTensor())) : value;
  if (!value.isList()) return value;
  impl::GenericList list(value.toList().elementType());
  for (const auto& item : value.toListRef()) list.push_back(map_tensors(item, change));
  return list;
}

Stack run_cpu_kernel(const OperatorHandle& op, Stack stack) {
  impl::ExcludeDispatchKeyGuard plain(autograd_dispatch_keyset_with_ADInplaceOrView | autocast_dispatch_keyset);
  std::optional<DrawingOnDevice> drawing;
  if (op.hasTag(at::Tag::nondeterministic_seeded)) drawing.emplace();
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), &stack);
  return stack;
}

// An index out of range is a device assert: the kernel gives nonsense, and the host hears of it at its next sync.
Stack run_asserting_kernel(const OperatorHandle& op, Stack stack) {
  try {
    return run_cpu_kernel(op, stack);
  } catch (const Error& error) {
    if (error.msg().find(" out of ") == std::string::npos) throw;
  }
  state.faulted = true;
  for (size_t i = 1; i < stack.size(); i++)
    stack[i] = map_tensors(stack[i], [](const Tensor& each) { return each.dtype() == kLong ? each.mul(0) : each; });
  return run_cpu_kernel(op, stack);
}

void launch(const OperatorHandle& op, Stack* stack) {
  const auto name = op.schema().name().substr(op.schema().name().find("::") + 2);
  const size_t count = op.schema().arguments().size();
  Stack arguments(stack->end() - count, stack->end());
  std::vector<std::pair<Tensor, Tensor>> aliases;  // each tensor argument, and its memory as a CPU tensor
  std::optional<Device> device;
  bool mixed = false;
  for (const auto& argument : arguments)
    map_tensors(argument, [&](const Tensor& each) {
      if (each.is_cuda() && !device) device = each.device();
      mixed |= each.is_cuda() ? each.device() != *device : each.dim() > 0;
      return each;
    });
  OptionalDeviceGuard guard(device);
  if (VIEWS.count(name)) return op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  fail_if_dead();
  TORCH_CHECK(!mixed || TAKING_HOST_TENSORS.count(name), "Expected all tensors to be on the same device in ", name);

  const bool download = name == "copy_" && !arguments[0].toTensor().is_cuda();
  const bool upload = name == "copy_" && !arguments[1].toTensor().is_cuda();
  const bool non_blocking = name == "copy_" && arguments[2].toBool();
  const bool delayed = download && non_blocking && is_pinned(arguments[0].toTensor().storage().data());
  const IValue first = arguments[0];
  std::set<const void*> storages;
  for (auto& argument : arguments)
    argument = argument.isDevice() ? IValue(Device(kCPU)) : map_tensors(argument, [&](const Tensor& each) {
      storages.insert(each.storage().data());
      for (auto& [real, alias] : aliases)
        if (real.is_same(each)) return alias;
      return aliases.emplace_back(each, on_host(each)).second;
    });
  await([&](const Collective& each) {
    return std::any_of(storages.begin(), storages.end(), [&](auto* data) { return each.storages.count(data); });
  });
  stack->resize(stack->size() - count);

  // A kernel that works in place has no result to wait for, so it queues up. Any other holds the host until the
  // stream is empty, as a full launch queue would.
  const bool in_place = name.back() == '_' && op.schema().returns().size() == 1 && !download && !upload &&
                        !op.hasTag(at::Tag::nondeterministic_seeded);
  if (in_place && !advance()) {
    Lock lock(state.mutex);
    state.stream.push_back([op, arguments] { return run_cpu_kernel(op, arguments), true; });
    return stack->push_back(first);
  }
  if (READING.count(name) || (download && !delayed) || (upload && !non_blocking)) {
    if (state.warns_on_sync) TORCH_WARN("called a synchronizing CUDA operation");
    synchronize();
  }
  if (!state.faulted) drain();
  if (upload) deliver();
  const Stack results = ASSERTING.count(name) ? run_asserting_kernel(op, arguments) : run_cpu_kernel(op, arguments);

  if (delayed && first.toTensor().numel()) {  // the target holds nonsense until the next sync
    Lock lock(state.mutex);
    const Tensor target = first.toTensor().tensor_data();
    state.undelivered.emplace_back(target, target.clone());
    target.fill_(target.is_floating_point() ? Scalar(NAN) : Scalar(1));
  }
  for (auto& [real, alias] : aliases)  // the kernel may have resized an `out` argument
    if (real.is_cuda()) {
      auto* impl = real.unsafeGetTensorImpl();
      if (real.storage().data() != alias.storage().data()) impl->set_storage_keep_dtype(on_device(alias).storage());
      if (real.sizes() != alias.sizes() || real.strides() != alias.strides())
        impl->set_sizes_and_strides(alias.sizes(), alias.strides(), alias.storage_offset());
    }
  for (const auto& result : results)
    stack->push_back(map_tensors(result, [&](const Tensor& each) {
      for (auto& [real, alias] : aliases)
        if (alias.is_same(each)) return real;
      return on_device(each);
    }));
}

// What torch asks of a device

struct Guard final : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  Device getDevice() const override { return {kCUDA, current}; }
  void uncheckedSetDevice(Device device) const noexcept override { current = device.has_index() ? device.index() : current; }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  Device exchangeDevice(Device device) const override {
    const Device before = getDevice();
    setDevice(device);
    return before;
  }
  DeviceIndex deviceCount() const noexcept override { return MOST_DEVICES; }
  Stream getStream(Device device) const override { return Stream(Stream::DEFAULT, device.has_index() ? device : getDevice()); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeStream(const Stream&) const override { synchronize(); }
  void synchronizeDevice(const DeviceIndex) const override { synchronize(); }
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

using WorkPointer = intrusive_ptr<c10d::Work>;
}  // namespace

namespace at {
struct CUDAHooks final : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex device) const override { return state.peak[device]; }
  DeviceIndex deviceCount() const override { return MOST_DEVICES; }
  int getNumGPUs() const override { return MOST_DEVICES; }
  DeviceIndex getCurrentDevice() const override { return current; }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
};
REGISTER_CUDA_HOOKS(CUDAHooks)
}  // namespace at

namespace c10d {
struct IdleTimer final : Timer {  // DDP's logger needs a timer for each kind of device
  explicit IdleTimer(Device) {}
  std::optional<int64_t> measureDifference(Event, Event) override { return std::nullopt; }
};
C10_REGISTER_TYPED_CLASS(TimerRegistry, kCUDA, IdleTimer)
}  // namespace c10d

TORCH_LIBRARY_IMPL(_, CUDA, library) { library.fallback(torch::CppFunction::makeFromBoxedFunction<&launch>()); }

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  // torch has a kernel for any device for these, which would look for CUDA's own code or make many launches of one.
  for (auto name : {"copy_", "convolution", "convolution_backward", "native_layer_norm", "native_group_norm", "_foreach_norm.Scalar"})
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&launch>());
}

TORCH_LIBRARY(simulator, library) {
  library.def("on_host", [](const Tensor& tensor) {
    await([&](const Collective& each) { return each.storages.count(tensor.storage().data()); });
    if (!state.faulted) drain();
    return on_host(tensor);
  });
  library.def("on_device", [](const Tensor& tensor) { return on_device(tensor); });
  library.def("generator", generator);
  library.def("synchronize", [] {
    await([](const Collective&) { return true; });
    synchronize();
  });
  library.def("is_idle", [] { return advance(); });
  library.def("is_faulted", [] { return fail_if_dead(), state.faulted; });
  library.def("sleep", [](double seconds) {
    Lock lock(state.mutex);
    state.stream.push_back([end = Clock::now() + std::chrono::duration<double>(seconds)] { return Clock::now() > end; });
  });
  library.def("current_device", []() -> int64_t { return current; });
  library.def("set_device", [](int64_t device) { current = device; });
  library.def("set_cap", [](int64_t bytes) { state.cap = bytes; });
  library.def("memory", [](int64_t device) { return std::tuple(state.allocated[device], state.peak[device]); });
  library.def("reset_peak", [](int64_t device) { state.peak[device] = state.allocated[device]; });
  library.def("forget_memory", [] { std::fill_n(state.peak, MOST_DEVICES, 0); });
  library.def("warn_on_sync", [](bool on) { state.warns_on_sync = on; });
  library.def("track", [](WorkPointer work, std::vector<Tensor> tensors, double timeout) {
    Collective collective{work, {}, Clock::now() + std::chrono::milliseconds(int64_t(1000 * timeout))};
    for (const auto& tensor : tensors) collective.storages.insert(tensor.storage().data());
    Lock lock(state.mutex);
    state.in_flight.push_back(collective);
  });
  library.def("await_work", [](WorkPointer work) { await([&](const Collective& each) { return each.work == work; }); });
}
