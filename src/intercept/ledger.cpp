#include "intercept/ledger.hpp"

#include <algorithm>
#include <cstdio>
#include <map>
#include <mutex>
#include <set>

#include <millpond/default_pool.hpp>

#include "check/checker_list.hpp"
#include "check/settings.hpp"
#include "driver/device.hpp"
#include "driver/scopes.hpp"
#include "intercept/handlers.hpp"
#include "support/faults.hpp"

namespace millpond::intercept {
namespace {

struct device_list {
  std::vector<std::atomic<served_device*>> served{static_cast<std::size_t>(driver::load())};
  /// Guards the rest, and changes of `served`. No block is allocated under it.
  std::mutex mutex;
  /// Devices that were reset, or are not peers of all others.
  std::set<int> left_to_driver;
  std::set<int> users;
  /// It is apart, since every free takes it.
  std::mutex readers_mutex;
  std::multimap<int, CUcontext> readers;
};

struct block_list {
  std::mutex mutex;
  std::map<CUdeviceptr, served_block> by_address;
  unsigned long long last_id = 1ULL << 62;
};

// Neither is ever destroyed, since a global's destructor may free.
device_list& the_devices() {
  static auto* const all = new device_list;
  return *all;
}

block_list& the_blocks() {
  static auto* const all = new block_list;
  return *all;
}

// Without these rights a plain copy between two devices fails on mapped pages, though it works on
// the driver's own blocks.
void open_to_users(const device_list& all) {
  for (served_device* owner : served_devices()) {
    for (const int user : all.users) owner->pool.enable_peer_access(device_id{user});
  }
}

served_device* start_serving(CUcontext context) {
  // memcheck can't see a block's ends inside a pool.
  if (checking::is_under_sanitizer()) return nullptr;
  const device_id device = device_of(context);
  if (!driver::is_primary(context, device)) return nullptr;
  device_list& all = the_devices();
  const deferred_faults faults;
  const std::lock_guard lock{all.mutex};
  auto& slot = all.served[static_cast<std::size_t>(device.value())];
  if (slot != nullptr || all.left_to_driver.contains(device.value())) return slot;
  // Decided before the first block, which a copy to such a device could not read later.
  if (!driver::is_peer_of_all(device)) {
    all.left_to_driver.insert(device.value());
    std::fprintf(stderr,
                 "millpond: warning: cudaMalloc on device %d stays with the driver, outside any "
                 "limit or recording, since another device can't be its peer. To pool it, hide "
                 "that one with CUDA_VISIBLE_DEVICES\n",
                 device.value());
    return nullptr;
  }
  slot = new served_device{device, context};
  all.users.insert(device.value());
  open_to_users(all);
  admit_to_ipc_handles(device);
  return slot;
}

}  // namespace

served_device::served_device(device_id id, CUcontext primary)
    : device{id},
      context{primary},
      is_integrated{driver::has(id, CU_DEVICE_ATTRIBUTE_INTEGRATED)},
      pool{default_pool(id)},
      quiet{std::in_place, id},
      declared{pool.declare_stream(*quiet)} {}

device_id device_of(CUcontext context) {
  const driver::context_scope scope{context};
  return current_device();
}

// Chunks are for CUDA's own IPC and tools, which need each block to be an allocation of its own.
served_device* server_of(CUcontext context) {
  if (context == nullptr) return nullptr;
  served_device* found = nullptr;
  for (served_device* each : the_devices().served) {
    if (each != nullptr && each->context == context) found = each;
  }
  if (found == nullptr) found = start_serving(context);
  const bool serves = found != nullptr && found->pool.backend() == pool_backend::virtual_memory;
  return serves ? found : nullptr;
}

std::vector<served_device*> served_devices() {
  std::vector<served_device*> found;
  for (served_device* each : the_devices().served) {
    if (each != nullptr) found.push_back(each);
  }
  return found;
}

void admit_device(device_id user) {
  device_list& all = the_devices();
  const deferred_faults faults;
  const std::lock_guard lock{all.mutex};
  all.users.insert(user.value());
  open_to_users(all);
  admit_to_ipc_handles(user);
}

void add_reader(device_id owner, CUcontext reader) {
  const std::lock_guard lock{the_devices().readers_mutex};
  the_devices().readers.emplace(owner.value(), reader);
}

std::vector<CUcontext> readers_of(device_id owner) {
  const std::lock_guard lock{the_devices().readers_mutex};
  std::vector<CUcontext> found;
  for (auto [each, end] = the_devices().readers.equal_range(owner.value()); each != end; ++each) {
    found.push_back(each->second);
  }
  return found;
}

// The pool's events and streams are about to die with the context, while its pages would not.
void retire(device_id device) {
  device_list& all = the_devices();
  std::unique_lock lock{all.mutex};
  served_device* const home = all.served.at(static_cast<std::size_t>(device.value())).exchange({});
  if (home == nullptr) return;
  all.left_to_driver.insert(device.value());
  lock.unlock();

  std::vector<served_block> blocks;
  {
    const std::lock_guard listed{the_blocks().mutex};
    std::erase_if(the_blocks().by_address, [&](const auto& each) {
      if (each.second.home == home) blocks.push_back(each.second);
      return each.second.home == home;
    });
  }
  driver::synchronize(home->context);
  for (const served_block& each : blocks) give_back(each, *home->quiet);
  home->declared = {};
  home->pool.trim();
  for (const auto& each : checking::all_checkers()) {
    if (each->device() == device) each->check_finally(checking::checker::ending::of_pool);
  }
  // The trim has waited for its own fences. Once the pool has seen the earlier ones pass too, idle
  // release asks about no event.
  std::ignore = home->pool.usage();
  home->quiet.reset();
}

void enter(served_block block) {
  const std::lock_guard lock{the_blocks().mutex};
  if (block.id == 0) block.id = ++the_blocks().last_id;
  the_blocks().by_address.emplace(block.address, block);
}

std::optional<served_block> withdraw(CUdeviceptr address) {
  const std::lock_guard lock{the_blocks().mutex};
  const auto found = the_blocks().by_address.find(address);
  if (found == the_blocks().by_address.end() || found->second.home == nullptr) return std::nullopt;
  return the_blocks().by_address.extract(found).mapped();
}

void withdraw_opened(CUdeviceptr address) {
  const std::lock_guard lock{the_blocks().mutex};
  the_blocks().by_address.erase(address);
}

std::optional<served_block> block_around(CUdeviceptr inside) {
  const std::lock_guard lock{the_blocks().mutex};
  const auto after = the_blocks().by_address.upper_bound(inside);
  if (after == the_blocks().by_address.begin()) return std::nullopt;
  const served_block& before = std::prev(after)->second;
  return inside - before.address < before.bytes ? std::optional{before} : std::nullopt;
}

void note_synced_operations(CUdeviceptr address, bool are_synced) {
  const std::lock_guard lock{the_blocks().mutex};
  const auto found = the_blocks().by_address.find(address);
  if (found != the_blocks().by_address.end()) found->second.syncs_memory_operations = are_synced;
}

void count_as_live(const served_block& block) noexcept {
  served_device& home = *block.home;
  home.live_bytes += block.bytes;
  if (!block.is_stream_ordered) return;
  const std::size_t now = home.ordered_bytes += block.bytes;
  for (std::atomic<std::size_t>* peak : {&home.most_used_bytes, &home.most_reserved_bytes}) {
    std::size_t seen = *peak;
    while (seen < now && !peak->compare_exchange_weak(seen, now)) {
    }
  }
}

void give_back(const served_block& block, stream_ref after) noexcept {
  block.home->pool.deallocate(after, reinterpret_cast<void*>(block.address), block.bytes,
                              alignment_for(block.bytes));
  block.home->live_bytes -= block.bytes;
  if (block.is_stream_ordered) block.home->ordered_bytes -= block.bytes;
}

}  // namespace millpond::intercept
