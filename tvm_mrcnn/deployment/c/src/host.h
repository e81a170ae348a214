// What this machine offers: its instructions, and the share of its CPUs that this process may use.
#pragma once

#include <sched.h>
#include <sys/utsname.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <optional>
#include <set>
#include <sstream>
#include <string>
#include <vector>

namespace tvm_mrcnn {

// Empty if the file cannot be read.
inline std::string ReadFile(const std::filesystem::path& path) {
  std::ostringstream text;
  text << std::ifstream(path, std::ios::binary).rdbuf();
  return text.str();
}

inline std::string Machine() {
  utsname name{};
  uname(&name);
  return name.machine;
}

// As /proc/cpuinfo spells them, if it lists them.
inline std::optional<std::set<std::string>> CpuFeatures() {
  const std::string label = Machine() == "aarch64" ? "Features" : "flags";
  std::ifstream file("/proc/cpuinfo");
  for (std::string line; std::getline(file, line);) {
    if (line.rfind(label, 0) != 0) continue;
    std::istringstream words(line.substr(line.find(':') + 1));
    return std::set<std::string>(std::istream_iterator<std::string>(words), {});
  }
  return std::nullopt;
}

inline std::vector<int> AllowedCpus() {
  cpu_set_t mask;
  if (sched_getaffinity(0, sizeof mask, &mask)) return {0};
  std::vector<int> cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &mask)) cpus.push_back(cpu);
  }
  return cpus;
}

// A thread per CPU that affinity and container quotas allow, or fewer if the environment asks for that.
inline int DefaultThreads() {
  long threads = AllowedCpus().size();
  const char* asked = std::getenv("TVM_NUM_THREADS");
  if (!asked || !*asked) asked = std::getenv("OMP_NUM_THREADS");
  if (asked && std::atol(asked) > 0) threads = std::min(threads, std::atol(asked));

  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const size_t first = line.find(':') + 1, second = line.find(':', first);
    const std::string controllers = "," + line.substr(first, second - first) + ",";
    const bool unified = controllers == ",,";
    if (!unified && controllers.find(",cpu,") == std::string::npos) continue;
    for (auto group = std::filesystem::path(line.substr(second + 1)).relative_path();; group = group.parent_path()) {
      const auto folder = (unified ? "/sys/fs/cgroup" : "/sys/fs/cgroup/cpu") / group;
      std::istringstream limit(unified
                                   ? ReadFile(folder / "cpu.max")
                                   : ReadFile(folder / "cpu.cfs_quota_us") + ReadFile(folder / "cpu.cfs_period_us"));
      long quota = 0, period = 0;
      if (limit >> quota >> period && quota > 0 && period > 0) threads = std::clamp(quota / period, 1L, threads);
      if (group.empty()) break;
    }
  }
  return threads;
}

}  // namespace tvm_mrcnn
