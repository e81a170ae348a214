// An NVIDIA GPU as a Device. Once warm, a call allocates nothing, and waits only for its counts and its results.
//
// Kernels run on the default stream, since that is where the VM reads counts.
#pragma once

#include <tvm/ffi/extra/c_env_api.h>

#include <list>
#include <numeric>
#include <utility>

#include "device.h"
#include "driver.h"

namespace tvm_mrcnn {

class Gpu final : public Device {
 public:
  Gpu(const Manifest& manifest, int index)
      : index_(index),
        driver_(manifest, index),
        side_(driver_.Create("cuStreamCreate", "cuStreamDestroy_v2", kNonBlocking)),
        uploaded_(driver_.Create("cuEventCreate", "cuEventDestroy_v2", kNoTiming)) {}

  DLDevice place() const override { return {kDLCUDA, index_}; }

  ffi::Tensor Load(const Memory& mapped, const Weight& weight) override {
    const Memory memory = driver_.Allocate(std::max<size_t>(weight.bytes, 1), false);
    driver_.Check("cuMemcpyHtoDAsync_v2", memory.get(), mapped.get() + weight.offset, size_t(weight.bytes), kDefault);
    return View(memory, 0, weight.shape, weight.dtype, place());
  }

  ffi::Tensor Workspace(size_t size) override {
    if (Reserve(workspace_, size, size)) graphs_.clear();
    return View(workspace_.memory, 0, {int64_t(workspace_.size)}, kUint8, place());
  }

  std::vector<ffi::Any> Stage(const Inputs& inputs, const Inputs* following) override {
    bool in_place = std::exchange(staged_, nullptr) == &inputs;
    following_ = following && !OnGpu(*following) ? following : nullptr, uploading_ = false;
    const size_t ahead = following_ ? Extent(*following_) : 0;
    if (Reserve(inputs_, std::max(Extent(inputs), ahead))) graphs_.clear(), in_place = false;
    Reserve(landing_, ahead), Reserve(pinned_ahead_, ahead);
    if (!in_place) Reserve(pinned_, Extent(inputs)), Upload(inputs, pinned_, inputs_, kDefault);
    sizes_.clear();
    for (const Input& input : inputs) sizes_.insert(sizes_.end(), input.shape.begin(), input.shape.end());
    return Arguments(inputs, inputs_.memory, place());
  }

  void Launch(const std::function<void()>& prologue) override {
    if (prologue) {
      const Memory graph = GraphOf(prologue);
      graph ? driver_.Check("cuGraphLaunch", graph.get(), kDefault) : prologue();
    }
    if (following_ && !std::exchange(uploading_, true)) {
      Upload(*following_, pinned_ahead_, landing_, side_.get());
      driver_.Check("cuEventRecord", uploaded_.get(), side_.get());
    }
  }

  std::vector<Bytes> Fetch(const std::vector<ffi::Tensor>& results) override {
    auto start = [&](size_t i) { return static_cast<char*>(results[i].data_ptr()) + results[i].byte_offset(); };
    std::vector<size_t> order(results.size()), offsets(results.size());
    std::iota(order.begin(), order.end(), 0);
    std::sort(order.begin(), order.end(), [&](size_t a, size_t b) { return start(a) < start(b); });
    // Neighbours in the workspace come in one copy.
    std::vector<std::pair<char*, char*>> spans;
    size_t before = 0;  // the bytes of all spans but the last
    for (size_t i : order) {
      char *first = start(i), *end = first + ffi::GetDataSize(results[i]), *base = workspace_.memory.get();
      if (first == end) continue;
      if (spans.empty() || spans.back().first < base || end > base + workspace_.size ||
          first > spans.back().second + kLongestGap) {
        if (!spans.empty()) before += spans.back().second - spans.back().first;
        spans.emplace_back(first, end);
      }
      spans.back().second = std::max(spans.back().second, end);
      offsets[i] = before + (first - spans.back().first);
    }
    const size_t total = spans.empty() ? 0 : before + (spans.back().second - spans.back().first);
    Reserve(pinned_results_, total, std::max<size_t>(2 * total, 1 << 20));
    char* next = pinned_results_.memory.get();
    for (const auto& [first, end] : spans) {
      driver_.Check("cuMemcpyDtoHAsync_v2", next, first, size_t(end - first), kDefault);
      next += end - first;
    }
    if (uploading_) {
      driver_.Check("cuStreamWaitEvent", kDefault, uploaded_.get(), 0u);
      driver_.Check("cuMemcpyDtoDAsync_v2", inputs_.memory.get(), landing_.memory.get(), Extent(*following_), kDefault);
    }
    Synchronize();
    staged_ = uploading_ ? following_ : nullptr;
    std::vector<Bytes> copies;
    for (size_t i = 0; i < results.size(); ++i) {
      const char* first = pinned_results_.memory.get() + offsets[i];
      copies.emplace_back(first, first + ffi::GetDataSize(results[i]));
    }
    return copies;
  }

  void Synchronize() override { driver_.Check("cuStreamSynchronize", kDefault); }

  void Abandon() override {
    staged_ = nullptr;
    for (char* stream : {side_.get(), kDefault}) driver_.Call("cuStreamSynchronize", stream);
  }

 private:
  static constexpr char* kDefault = nullptr;  // stream
  static constexpr unsigned kNonBlocking = 1, kNoTiming = 2;
  static constexpr int kRelaxedCapture = 2;
  static constexpr size_t kGraphs = 16, kLongestGap = 1 << 16;

  struct Buffer {
    bool pinned;
    Memory memory = nullptr;
    size_t size = 0;
  };

  struct Graph {
    std::vector<int64_t> sizes;
    Memory ready = nullptr;
    bool tried = false;
  };

  static bool OnGpu(const Inputs& inputs) {
    return std::any_of(inputs.begin(), inputs.end(), [](const Input& input) { return input.on_gpu; });
  }

  // Whether it had to grow, which loses its content. By default that leaves room for somewhat larger images.
  bool Reserve(Buffer& buffer, size_t size, size_t grown = 0) {
    if (size <= buffer.size) return false;
    if (buffer.memory) Synchronize();
    buffer.memory.reset(), buffer.size = 0;  // first, so that the two never add up
    grown = grown ? grown : size + size / 4;
    buffer.memory = driver_.Allocate(grown, buffer.pinned), buffer.size = grown;
    return true;
  }

  void Upload(const Inputs& inputs, const Buffer& pinned, const Buffer& to, char* stream) const {
    char *host = pinned.memory.get(), *device = to.memory.get();
    size_t offset = 0, sent = 0;
    auto send = [&] {
      if (offset > sent) driver_.Check("cuMemcpyHtoDAsync_v2", device + sent, host + sent, offset - sent, stream);
    };
    for (const Input& input : inputs) {
      if (input.on_gpu) {
        send();
        driver_.CopyRows(device + offset, input.data, input.rows, input.row_bytes, input.stride);
        sent = offset + Aligned(input.bytes());
      } else if (input.data) {
        input.CopyTo(host + offset);
      }
      offset += Aligned(input.bytes());
    }
    send();
  }

  // Sizes get a graph when they come for the second time, by when every kernel is loaded. Null if there is none.
  Memory GraphOf(const std::function<void()>& prologue) {
    const auto known = std::find_if(graphs_.begin(), graphs_.end(), [&](auto& graph) { return graph.sizes == sizes_; });
    if (known == graphs_.end()) {
      graphs_.push_front({sizes_});
      graphs_.resize(std::min(graphs_.size(), kGraphs));
      return nullptr;
    }
    graphs_.splice(graphs_.begin(), graphs_, known);
    if (!std::exchange(known->tried, true)) known->ready = Capture(prologue);
    return known->ready;
  }

  // Whatever fails here fails again, and is reported, when the kernels are launched one by one instead.
  Memory Capture(const std::function<void()>& prologue) const {
    if (driver_.Call("cuStreamBeginCapture_v2", side_.get(), kRelaxedCapture)) return nullptr;
    TVMFFIEnvSetStream(kDLCUDA, index_, side_.get(), nullptr);
    bool whole = true;
    try {
      prologue();
    } catch (const std::exception&) {
      whole = false;
    }
    TVMFFIEnvSetStream(kDLCUDA, index_, kDefault, nullptr);
    char *graph = nullptr, *ready = nullptr;
    if (driver_.Call("cuStreamEndCapture", side_.get(), &graph)) return nullptr;
    whole = whole && !driver_.Call("cuGraphInstantiateWithFlags", &ready, graph, 0ull);
    driver_.Call("cuGraphDestroy", graph);
    return whole ? driver_.Owned(ready, "cuGraphExecDestroy") : nullptr;
  }

  const int index_;
  const Driver driver_;
  const Memory side_, uploaded_;  // a stream for the next image and for captures, and an event
  // Graphs hold addresses, so every image is read from `inputs_`. The next one waits in `landing_` meanwhile.
  Buffer workspace_{false}, inputs_{false}, landing_{false}, pinned_{true}, pinned_ahead_{true}, pinned_results_{true};
  const Inputs *following_ = nullptr, *staged_ = nullptr;
  bool uploading_ = false;
  std::vector<int64_t> sizes_;
  std::list<Graph> graphs_;  // the latest first
};

}  // namespace tvm_mrcnn
