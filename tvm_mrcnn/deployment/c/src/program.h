// The library, the weights and the VM. For one thread at a time.
#pragma once

#include <fcntl.h>
#include <tvm/ffi/extra/module.h>
#include <tvm/ffi/function.h>
#include <unistd.h>

#include <atomic>
#include <map>

#include "gpu.h"

namespace tvm_mrcnn {

using Outputs = std::map<std::string, Bytes>;

class Program {
 public:
  Program(const fs::path& folder, int index)
      : manifest(folder), device_(OpenDevice(manifest, index)), library_(LoadLibrary(folder)), vm_(NewVm()) {
    LoadWeights(folder / kWeights);
  }

  // `following` is the next call's, if that is known.
  Outputs Run(const Inputs& inputs, const Inputs* following) {
    // A GPU reports a fault only at some later call. Waiting for each kernel tells which it was.
    const char* blocking = std::getenv("CUDA_LAUNCH_BLOCKING");
    const bool watched = OnGpu() && (!std::exchange(warm_, true) || (blocking && blocking == std::string("1")));
    running_.clear();
    try {
      const auto results = Call(watched ? WatchedVm() : vm_, device_->Stage(inputs, following), watched);
      if (results.size() != manifest.outputs.size()) throw Failure("The manifest lists other outputs.", kRemedy);
      std::vector<Bytes> copies = device_->Fetch({results.begin(), results.end()});
      Outputs outputs;
      for (size_t i = 0; i < copies.size(); ++i) outputs[manifest.outputs[i]] = std::move(copies[i]);
      return outputs;
    } catch (const ffi::Error& error) {
      device_->Abandon();
      if (!OnGpu() || error.message().find("CUDA") == std::string::npos) throw;
      throw Fault(error.message());
    } catch (const DriverError& error) {
      device_->Abandon();
      throw Fault(error.what());
    } catch (...) {
      device_->Abandon();
      throw;
    }
  }

  const Manifest manifest;

 private:
  static std::unique_ptr<Device> OpenDevice(const Manifest& manifest, int index) {
    if (manifest.device == "cuda") return std::make_unique<Gpu>(manifest, index);
    if (manifest.device != "cpu") {
      throw Failure("This library cannot run an artifact for ", manifest.device, ". Compile it for the CPU.");
    }
    if (index != 0) throw Failure("device ", index, " picks a GPU, and this artifact was compiled for a CPU. Pass 0.");
    return std::make_unique<Cpu>();
  }

  static ffi::Module LoadLibrary(const fs::path& folder) {
    // dlopen answers a name that it knows with the library it loaded then, even if the file has been replaced. So each
    // load spells the path in a new way: its serial number in binary, written with separators that change nothing.
    static std::atomic<uint64_t> loads{0};
    std::string spelling = "/./";
    for (uint64_t serial = ++loads; serial; serial /= 2) spelling += serial % 2 ? "./" : "/";
    return ffi::Module::LoadFromFile(folder.string() + spelling + kLibrary);
  }

  bool OnGpu() const { return device_->place().device_type != kDLCPU; }

  void LoadWeights(const fs::path& path) {
    const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
    const Memory mapped = file < 0 ? nullptr : Map(manifest.weights_size, PROT_READ, MAP_PRIVATE, file);
    const int cause = errno;
    if (file >= 0) close(file);
    if (!mapped) throw Failure("Cannot map ", path.string(), " (", std::strerror(cause), ").");
    for (const Weight& weight : manifest.weights) weights_.push_back(device_->Load(mapped, weight));
    device_->Synchronize();
  }

  ffi::Module NewVm() const {
    constexpr int kNaiveAllocator = 1, kCpu = kDLCPU;
    const auto vm = library_->GetFunction("vm_load_executable").value()().cast<ffi::Module>();
    const ffi::Function initialize = vm->GetFunction("vm_initialization").value();
    if (const DLDevice place = device_->place(); OnGpu()) {
      initialize(int{place.device_type}, place.device_id, kNaiveAllocator, kCpu, 0, kNaiveAllocator);
    } else {
      initialize(kCpu, 0, kNaiveAllocator);
    }
    return vm;
  }

  // One that waits for each kernel, whose name is in `running_` meanwhile.
  ffi::Module WatchedVm() {
    const ffi::Module vm = NewVm();
    auto instrument = [this](ffi::PackedArgs call, ffi::Any*) {
      const auto name = call[1].cast<std::string>();
      if (!manifest.kernels.count(name)) return;
      if (call[2].cast<bool>()) {
        running_ = name;
      } else {
        device_->Synchronize();
        running_.clear();
      }
    };
    vm->GetFunction("set_instrument").value()(ffi::Function::FromPacked(instrument));
    return vm;
  }

  ffi::Array<ffi::Tensor> Call(const ffi::Module& vm, const std::vector<ffi::Any>& inputs, bool watched) {
    auto call = [](const ffi::Function& function, const std::vector<ffi::AnyView>& arguments) {
      ffi::Any returned;
      function.CallPacked(arguments.data(), arguments.size(), &returned);
      return returned;
    };
    const auto size =
        call(vm->GetFunction("workspace_size").value(), {inputs.begin(), inputs.end()}).cast<ffi::Shape>();
    const bool prologue = library_->GetFunction("has_function").value()("prologue").cast<bool>();
    while (true) {
      const ffi::Tensor workspace = device_->Workspace(size[0] + (prologue ? spare_ : 0));
      std::vector<ffi::AnyView> arguments(inputs.begin(), inputs.end());
      arguments.push_back(workspace);
      arguments.insert(arguments.end(), weights_.begin(), weights_.end());
      try {
        std::function<void()> launch;
        if (prologue) launch = [&] { call(vm->GetFunction("prologue").value(), arguments); };
        if (launch && watched) std::exchange(launch, nullptr)();
        device_->Launch(launch);
        return call(vm->GetFunction("main").value(), arguments).cast<ffi::Array<ffi::Tensor>>();
      } catch (const ffi::Error& error) {
        // Tensors whose sizes depend on the data lie beyond `size`, and these are the words of a view that finds no
        // room.
        if (!prologue || error.message().find("backing array") == std::string::npos) throw;
        spare_ = 2 * (workspace.numel() - size[0]);
      }
    }
  }

  Failure Fault(const std::string& cause) const {
    return Failure("The GPU failed", running_.empty() ? "" : " in the kernel ", running_, " (",
                   cause.substr(0, cause.find('\n')), "). ",
                   running_.empty() ? "To learn in which kernel, set CUDA_LAUNCH_BLOCKING=1. " : "",
                   "Restart the process, and check the artifact with `tvm-mrcnn verify`.");
  }

  const std::unique_ptr<Device> device_;
  const ffi::Module library_, vm_;
  std::vector<ffi::Tensor> weights_;
  size_t spare_ = 32 << 20;
  bool warm_ = false;
  std::string running_;
};

}  // namespace tvm_mrcnn
