// The thread on which a model's kernels are launched.
//
// TVM's thread pool belongs to the thread that launches a kernel, and changes that thread's affinity. So callers never
// launch kernels themselves. The worker also takes their calls one at a time, as the VM requires.
#pragma once

#include <tvm/ffi/container/array.h>
#include <tvm/ffi/function.h>

#include <cfenv>
#include <condition_variable>
#include <future>
#include <mutex>
#include <queue>
#include <thread>

#include "host.h"

namespace tvm_mrcnn {

class Worker {
 public:
  Worker() : thread_([this] { Serve(); }) {}

  ~Worker() {
    Submit({});
    thread_.join();
  }

  // Waits for the job, and throws what it throws.
  template <class Job>
  void Run(Job job) {
    std::packaged_task<void()> task(job);
    std::future<void> done = task.get_future();
    Submit(std::move(task));
    done.get();
  }

  void StartPool(int threads) {
    Run([threads] {
      FlushSubnormals();                  // first, since the pool's threads inherit the mode
      constexpr int kShareAllCores = -3;  // every thread may run on any of the listed CPUs
      const auto configure = tvm::ffi::Function::GetGlobalRequired("runtime.config_threadpool");
      const std::vector<int> allowed = AllowedCpus();
      // The length of the first list sizes the pool. The second frees its threads to run on any allowed CPU.
      for (size_t length : {size_t(threads), std::max(size_t(threads), allowed.size())}) {
        tvm::ffi::Array<tvm::ffi::String> cpus;
        for (size_t i = 0; i < length; ++i) cpus.push_back(std::to_string(allowed[i % allowed.size()]));
        configure(kShareAllCores, threads, cpus);
      }
    });
  }

 private:
  // Arithmetic on subnormal numbers is many times slower on some CPUs. This holds for the calling thread alone.
  static void FlushSubnormals() {
    std::fenv_t mode;
    std::fesetenv(FE_DFL_ENV);
    std::fegetenv(&mode);
#ifdef __x86_64__
    mode.__mxcsr |= 0x8040;  // as results, and as operands
#else
    mode.__fpcr |= 1 << 24;
#endif
    std::fesetenv(&mode);
  }

  void Submit(std::packaged_task<void()> task) {
    std::lock_guard lock(mutex_);
    tasks_.push(std::move(task));
    waiting_.notify_one();
  }

  void Serve() {
    while (true) {
      std::unique_lock lock(mutex_);
      waiting_.wait(lock, [this] { return !tasks_.empty(); });
      std::packaged_task<void()> task = std::move(tasks_.front());
      tasks_.pop();
      lock.unlock();
      if (!task.valid()) return;
      task();
    }
  }

  std::mutex mutex_;
  std::condition_variable waiting_;
  std::queue<std::packaged_task<void()>> tasks_;
  std::thread thread_;
};

}  // namespace tvm_mrcnn
