// Where tensors live. This is all that differs between back ends at run time.
#pragma once

#include <sys/mman.h>
#include <tvm/ffi/container/tensor.h>

#include <functional>
#include <memory>

#include "request.h"

namespace tvm_mrcnn {

using Memory = std::shared_ptr<char>;
using Bytes = std::vector<uint8_t>;
constexpr char kLessMemory[] = " Lower scale, max_detections or max_proposals, or compile with a smaller --min-size.";

// Null if there is no room.
inline Memory Map(size_t size, int protection, int flags, int file) {
  void* start = mmap(nullptr, size, protection, flags, file, 0);
  if (start == MAP_FAILED) return nullptr;
  return Memory(static_cast<char*>(start), [size](char* mapped) { munmap(mapped, size); });
}

inline ffi::Tensor View(const Memory& memory, size_t offset, const ffi::Shape& shape, DLDataType dtype,
                        DLDevice place) {
  struct Loan {
    Memory memory;
    size_t offset;
    void AllocData(DLTensor* tensor) { tensor->data = memory.get() + offset; }
    void FreeData(DLTensor*) {}
  };
  return ffi::Tensor::FromNDAlloc(Loan{memory, offset}, shape, dtype, place);
}

inline size_t Aligned(size_t bytes) { return (bytes + kAlignment - 1) / kAlignment * kAlignment; }

// The room that inputs take one after the other.
inline size_t Extent(const Inputs& inputs) {
  size_t bytes = 0;
  for (const Input& input : inputs) bytes += Aligned(input.bytes());
  return bytes;
}

// A program's arguments, for inputs that lie so in `memory`.
inline std::vector<ffi::Any> Arguments(const Inputs& inputs, const Memory& memory, DLDevice place) {
  std::vector<ffi::Any> arguments;
  size_t offset = 0;
  for (const Input& input : inputs) {
    arguments.push_back(input.data ? ffi::Any(View(memory, offset, input.shape, input.dtype, place)) : input.shape);
    offset += Aligned(input.bytes());
  }
  return arguments;
}

// A call is Stage, Launch and Fetch, in that order.
class Device {
 public:
  virtual ~Device() = default;
  virtual DLDevice place() const = 0;
  virtual ffi::Tensor Load(const Memory& mapped, const Weight& weight) = 0;
  // At least `size` bytes, with any content. It is kept for the next call.
  virtual ffi::Tensor Workspace(size_t size) = 0;
  // `following` is the next call's, if that is known. Both last until that call is done.
  virtual std::vector<ffi::Any> Stage(const Inputs& inputs, const Inputs* following) = 0;
  virtual void Launch(const std::function<void()>& prologue) = 0;
  // Copies that owe nothing to TVM or to the model's library.
  virtual std::vector<Bytes> Fetch(const std::vector<ffi::Tensor>& results) = 0;
  // Waits for the kernels that have been launched.
  virtual void Synchronize() = 0;
  // After a call that failed.
  virtual void Abandon() {}
};

class Cpu final : public Device {
 public:
  DLDevice place() const override { return {kDLCPU, 0}; }

  ffi::Tensor Load(const Memory& mapped, const Weight& weight) override {
    return View(mapped, weight.offset, weight.shape, weight.dtype, place());
  }

  ffi::Tensor Workspace(size_t size) override {
    constexpr size_t kHugePage = 2 << 20;  // those save page faults and TLB misses
    if (!workspace_ || size_ < size) {
      workspace_.reset();  // first, so that the two never add up
      workspace_ = Allocate(size_ = (size / kHugePage + 1) * kHugePage);
      madvise(workspace_.get(), size_, MADV_HUGEPAGE);
    }
    return View(workspace_, 0, {int64_t(size_)}, kUint8, place());
  }

  std::vector<ffi::Any> Stage(const Inputs& inputs, const Inputs*) override {
    const Memory memory(static_cast<char*>(std::aligned_alloc(kAlignment, Extent(inputs))), std::free);
    if (!memory) throw Failure("There is no room for a copy of the image.");
    char* next = memory.get();
    for (const Input& input : inputs) {
      if (input.data) input.CopyTo(next);
      next += Aligned(input.bytes());
    }
    return Arguments(inputs, memory, place());
  }

  void Launch(const std::function<void()>& prologue) override {
    if (prologue) prologue();
  }

  std::vector<Bytes> Fetch(const std::vector<ffi::Tensor>& results) override {
    std::vector<Bytes> copies;
    for (const ffi::Tensor& tensor : results) {
      const uint8_t* start = static_cast<uint8_t*>(tensor.data_ptr()) + tensor.byte_offset();
      copies.emplace_back(start, start + ffi::GetDataSize(tensor));
    }
    return copies;
  }

  void Synchronize() override {}

 private:
  // The workspace has room for max_detections, and only the pages that are used cost memory.
  static Memory Allocate(size_t size) {
    Memory memory = Map(size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1);
    if (!memory) throw Failure("There is no room for ", size >> 20, " MiB of working memory.", kLessMemory);
    return memory;
  }

  Memory workspace_;
  size_t size_ = 0;
};

}  // namespace tvm_mrcnn
