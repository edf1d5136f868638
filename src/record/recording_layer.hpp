#pragma once

#include <memory>

#include "pool/pool.hpp"
#include "resource/configuration.hpp"
#include "resource/pool_layer.hpp"

namespace millpond {

/// Records to the file of `settings`, with every other pool of the process. Throws
/// `std::invalid_argument`.
[[nodiscard]] std::unique_ptr<pool_layer> make_recording_layer(std::unique_ptr<pool_layer> below,
                                                               const pool& core,
                                                               const configuration& settings);

}  // namespace millpond
