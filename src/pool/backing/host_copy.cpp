#include "pool/backing/host_copy.hpp"

#include <algorithm>

#include <millpond/size.hpp>

#include "driver/memory.hpp"
#include "driver/scopes.hpp"
#include "driver/transfer.hpp"
#include "pool/backing/pinned_chunks.hpp"
#include "support/faults.hpp"
#include "support/in_parallel.hpp"

namespace millpond {

copy_queue::~copy_queue() {
  try {
    if (!has_ended_) await();
  } catch (...) {
    report_current_exception();
  }
}

void copy_queue::add(std::uintptr_t target, std::uintptr_t source, std::size_t bytes) const {
  driver::copy_async(reinterpret_cast<void*>(target), reinterpret_cast<const void*>(source), bytes,
                     own_.get());
}

void copy_queue::await() {
  own_.synchronize();
  has_ended_ = true;
}

template <class Visit>
void host_copy::for_each_overlap(const chunk& in, std::span<const extent> wanted, Visit visit) {
  std::uintptr_t on_host = in.address;
  for (const extent& saved : in.saved) {
    for (auto each = std::ranges::upper_bound(wanted, saved.address, {}, &extent::end);
         each != wanted.end() && each->address < saved.end(); ++each) {
      const std::uintptr_t start = std::max(each->address, saved.address);
      visit(start, on_host + (start - saved.address), std::min(each->end(), saved.end()) - start);
    }
    on_host += saved.bytes;
  }
}

void host_copy::save(std::span<const extent> wanted) {
  if (source_ == nullptr) source_ = make_pinned_chunks();
  lay_out(wanted);
  keep_only(wanted);
  std::size_t missing = 0;
  for (const chunk& each : chunks_) missing += each.address == 0 ? each.bytes : 0;
  if (missing != 0 && missing > source_->available()) {
    throw driver::refusal{"the host or its container has " + format_size(source_->available()) +
                          " left"};
  }
  if (chunks_.empty()) return;
  copy_queue copies{device_};
  in_parallel(chunks_, tuning::pinning_threads, [&](chunk& each) {
    const driver::call_scope scope{driver::primary_context(device_)};
    if (each.address == 0) {
      each.address = source_->acquire(each.bytes);
      bytes_ += each.bytes;
    }
    std::uintptr_t on_host = each.address;
    for (const extent& part : each.saved) {
      copies.add(on_host, part.address, part.bytes);
      on_host += part.bytes;
    }
  });
  copies.await();
}

void host_copy::lay_out(std::span<const extent> wanted) {
  std::erase_if(chunks_, [](const chunk& each) { return each.address == 0; });
  for (chunk& each : chunks_) each.saved.clear();
  std::size_t left = 0;
  for (const extent& each : wanted) left += each.bytes;
  std::size_t next = 0;
  std::size_t room = 0;
  for (extent part : wanted) {
    while (part.bytes != 0) {
      if (room == 0 && next == chunks_.size()) {
        const std::size_t bytes = round_up(left, source_->granularity());
        chunks_.push_back({0, std::min(bytes, tuning::saved_chunk_bytes), {}});
      }
      if (room == 0) room = chunks_[next++].bytes;
      const std::size_t bytes = std::min(room, part.bytes);
      chunks_[next - 1].saved.push_back({range_id::none, part.address, bytes});
      part = {range_id::none, part.address + bytes, part.bytes - bytes};
      room -= bytes;
      left -= bytes;
    }
  }
}

std::unique_ptr<copy_queue> host_copy::restore(
    std::span<const extent> wanted, const std::function<void(const extent&)>& prepare) const {
  auto copies = std::make_unique<copy_queue>(device_);
  for (const chunk& each : chunks_) {
    for_each_overlap(each, wanted,
                     [&](std::uintptr_t on_device, std::uintptr_t on_host, std::size_t bytes) {
                       prepare({range_id::none, on_device, bytes});
                       copies->add(on_device, on_host, bytes);
                     });
  }
  return copies;
}

void host_copy::keep_only(std::span<const extent> wanted) {
  const auto needless = std::ranges::partition(chunks_, [&](const chunk& each) {
    bool is_needed = false;
    for_each_overlap(each, wanted, [&](auto... /*overlap*/) { is_needed = true; });
    return is_needed;
  });
  for (chunk& each : needless) each.saved.clear();
  in_parallel(needless, tuning::unpinning_threads, [this](chunk& each) {
    if (each.address == 0) return;
    source_->release(each.address, each.bytes);
    each.address = 0;
    bytes_ -= each.bytes;
  });
  chunks_.erase(needless.begin(), needless.end());
}

}  // namespace millpond
