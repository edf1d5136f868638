#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include <millpond/device.hpp>
#include <millpond/stream.hpp>

#include "heap/range.hpp"
#include "pool/backing/chunk_backing.hpp"

namespace millpond {

/// Copies under way. Whatever happens, none outlasts it, since their pages may be about to go.
class copy_queue {
 public:
  explicit copy_queue(device_id device) : own_{device} {}
  copy_queue(const copy_queue&) = delete;
  copy_queue& operator=(const copy_queue&) = delete;
  ~copy_queue();

  /// Needs a `driver::call_scope`. Any thread may call it.
  void add(std::uintptr_t target, std::uintptr_t source, std::size_t bytes) const;
  void await();

 private:
  stream own_;
  bool has_ended_ = false;
};

/// Some of a device's bytes, in pinned host memory. One thread at a time uses it, under no lock of
/// a pool. Extents are sorted by address, and no other work uses them.
class host_copy {
 public:
  explicit host_copy(device_id device) noexcept : device_{device} {}

  /// What is pinned. Any thread may ask.
  [[nodiscard]] std::size_t bytes() const noexcept { return bytes_; }

  /// Replaces the copy, in the memory that it has as far as that goes. Throws `driver::refusal`.
  void save(std::span<const extent> wanted);
  /// Begins to copy back what it has of `wanted`, each part once `prepare` has been given it. Needs
  /// a `driver::call_scope`.
  [[nodiscard]] std::unique_ptr<copy_queue> restore(
      std::span<const extent> wanted, const std::function<void(const extent&)>& prepare) const;
  /// Gives back the memory that holds nothing of `wanted`.
  void keep_only(std::span<const extent> wanted);

 private:
  struct chunk {
    /// 0 until it is pinned.
    std::uintptr_t address = 0;
    std::size_t bytes = 0;
    /// They lie side by side from its start.
    std::vector<extent> saved;
  };

  void lay_out(std::span<const extent> wanted);
  template <class Visit>
  static void for_each_overlap(const chunk& in, std::span<const extent> wanted, Visit visit);

  const device_id device_;
  std::shared_ptr<chunk_source> source_;
  std::vector<chunk> chunks_;
  std::atomic<std::size_t> bytes_{0};
};

}  // namespace millpond
