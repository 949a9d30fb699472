// What torch's Python-only set-up of a device lacks: an allocator, several devices, streams,
// events and generators. The memory is the host's, and all work is done before a call returns.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

using namespace c10;

namespace {

constexpr auto TYPE = DeviceType::PrivateUse1;
constexpr DeviceIndex COUNT = 2;
thread_local DeviceIndex current = 0;
thread_local StreamId streams[COUNT] = {};
std::atomic<int64_t> last_id = 0;
void (*notify)(const char* what, int64_t stream, int64_t event);

struct Memory : Allocator {
  DataPtr allocate(size_t bytes) override {
    auto data = GetCPUAllocator()->allocate(bytes);
    data.unsafe_set_device({TYPE, current});
    return data;
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
} memory;

struct Guard : impl::DeviceGuardImplInterface {
  static Device on(Device d) { return {TYPE, d.has_index() ? d.index() : current}; }
  DeviceType type() const override { return TYPE; }
  DeviceIndex deviceCount() const noexcept override { return COUNT; }
  Device getDevice() const override { return {TYPE, current}; }
  void uncheckedSetDevice(Device d) const noexcept override { current = on(d).index(); }
  void setDevice(Device d) const override {
    TORCH_CHECK(d.index() < COUNT, "invalid device ordinal");
    uncheckedSetDevice(d);
  }
  Device exchangeDevice(Device d) const override {
    auto old = getDevice();
    setDevice(d);
    return old;
  }
  Stream getStream(Device d) const override {
    return Stream(Stream::UNSAFE, on(d), streams[on(d).index()]);
  }
  Stream getDefaultStream(Device d) const override { return Stream(Stream::DEFAULT, on(d)); }
  Stream getNewStream(Device d, int) const override { return Stream(Stream::UNSAFE, on(d), ++last_id); }
  Stream getStreamFromGlobalPool(Device d, bool) const override { return getNewStream(d, 0); }
  Stream exchangeStream(Stream s) const override {
    return Stream(Stream::UNSAFE, s.device(), std::exchange(streams[s.device_index()], s.id()));
  }
  void record(void** event, const Stream& s, DeviceIndex, EventFlag) const override {
    notify("record", s.id(), int64_t(*event = (void*)++last_id));
  }
  void block(void* event, const Stream& s) const override { notify("block", s.id(), int64_t(event)); }
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeEvent(void* event) const override { notify("Event.synchronize", 0, int64_t(event)); }
  void synchronizeStream(const Stream& s) const override { notify("Stream.synchronize", s.id(), 0); }
  void synchronizeDevice(DeviceIndex) const override { notify("synchronize", 0, 0); }
};

struct Random : at::CPUGeneratorImpl {
  explicit Random(DeviceIndex index) { device_ = {TYPE, index < 0 ? current : index}; }
};

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  Allocator* getPinnedMemoryAllocator() const override { return GetCPUAllocator(); }
  at::Generator getNewGenerator(DeviceIndex i) const override { return at::make_generator<Random>(i); }
  void resizePrivateUse1Bytes(const Storage& storage, size_t bytes) const override {
    auto data = memory.allocate(bytes);
    data.unsafe_set_device(storage.device());
    memory.copy_data(data.get(), storage.data(), std::min(bytes, storage.nbytes()));
    storage.set_data_ptr_noswap(std::move(data));
    storage.set_nbytes(bytes);
  }
};

}  // namespace

extern "C" void install(decltype(notify) callback) {
  notify = callback;
  SetAllocator(TYPE, &memory);
  impl::registerDeviceGuard(TYPE, new Guard);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
}

// Makes `to` show the memory of `from`, as a tensor of that device, or of the host for -1.
extern "C" void alias(TensorImpl* to, TensorImpl* from, int index) {
  Device device = index < 0 ? Device(kCPU) : Device(TYPE, index);
  auto* owner = new Storage(from->storage());
  DataPtr data(owner->mutable_data(), owner, [](void* p) { delete (Storage*)p; }, device);
  auto* allocator = index < 0 ? GetCPUAllocator() : &memory;
  Storage storage(Storage::use_byte_size_t(), owner->nbytes(), std::move(data), allocator, true);
  to->set_storage_and_dtype(std::move(storage), from->dtype());
  to->set_sizes_and_strides(from->sizes(), from->strides(), from->storage_offset());
  to->_change_backend_component_keys(device);
  to->_set_neg(from->is_neg());
  to->_set_conj(from->is_conj());
}
