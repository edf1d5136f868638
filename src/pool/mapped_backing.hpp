#pragma once

#include <list>
#include <vector>

#include "pool/backing.hpp"
#include "pool/page_mover.hpp"

namespace millpond {

/// Maps pages side by side into long stretches of addresses, one or more for each zone. A block may
/// span pages, and any idle page can go back to the driver or be moved.
class mapped_backing final : public backing {
 public:
  mapped_backing(heap& ranges, footprint& budget, device_id device);
  ~mapped_backing() override;

  std::optional<extent> grow(const need& wanted, std::size_t budget, const range_filter& usable,
                             shortage& why, pool_lock& lock) override;
  bool add(std::size_t bytes, shortage& why, pool_lock& lock) override;
  void release(std::size_t keep, pool_lock& lock) override;
  void enable_peer_access(device_id peer) override;
  [[nodiscard]] page_mover* mover() noexcept override { return &mover_; }

 private:
  [[nodiscard]] range_id find_vacancy(zone where, std::size_t bytes);
  [[nodiscard]] bool fill(range_id vacancy, std::size_t least, shortage& why);
  void map_pages(range_id vacancy, std::size_t bytes, std::size_t largest_page);
  void release_page(page_map::iterator page, range_id first);

  heap& ranges_;
  footprint& footprint_;
  device_id device_;
  CUcontext context_;
  driver::page_kind kind_;
  /// The device and its peers.
  std::vector<device_id> readers_;
  std::list<driver::reservation> regions_;
  page_map pages_;
  page_mover mover_;
};

}  // namespace millpond
