# Knows nothing of CUDA, so its tests link it directly.
add_library(millpond_heap OBJECT heap/block_table.cpp heap/heap.cpp)

add_library(millpond SHARED
  $<TARGET_OBJECTS:millpond_heap>
  adaptors/limit_adaptor.cpp
  adaptors/meter.cpp
  adaptors/out_of_memory_adaptor.cpp
  adaptors/prefetch_adaptor.cpp
  adaptors/statistics_adaptor.cpp
  adaptors/tracking_adaptor.cpp
  c_interface/blocks.cpp
  c_interface/controls.cpp
  c_interface/status.cpp
  caller/call_site.cpp
  caller/label.cpp
  caller/open_scopes.cpp
  caller/request_origin.cpp
  caller/stack_trace.cpp
  caller/symbols.cpp
  caller/thread_slot.cpp
  check/annotations.cpp
  check/checker.cpp
  check/checker_list.cpp
  check/checking_layer.cpp
  check/fence_queues.cpp
  check/guarded_block.cpp
  check/inspector.cpp
  check/quarantine.cpp
  check/quarantine_reclaimer.cpp
  container/placement.cpp
  container/stream_mark.cpp
  container/thread_shares.cpp
  container/transfers.cpp
  driver/device.cpp
  driver/device_guard.cpp
  driver/driver.cpp
  driver/event.cpp
  driver/host_memory.cpp
  driver/host_pages.cpp
  driver/managed_memory.cpp
  driver/memory.cpp
  driver/memory_pool.cpp
  driver/pinned_budget.cpp
  driver/stream.cpp
  intercept/allocations.cpp
  intercept/contexts.cpp
  intercept/driver_pool.cpp
  intercept/handlers.cpp
  intercept/ipc.cpp
  intercept/ledger.cpp
  intercept/queries.cpp
  order/capture_gate.cpp
  order/stream_identity.cpp
  order/timeline.cpp
  plain/allocation.cpp
  plain/async_resource.cpp
  plain/callback_resource.cpp
  plain/direct_resources.cpp
  plain/pinned_resource.cpp
  pool/backing/chunk_backing.cpp
  pool/backing/host_copy.cpp
  pool/backing/mapped_backing.cpp
  pool/backing/migration.cpp
  pool/backing/pinned_chunks.cpp
  pool/backing/sleeper.cpp
  pool/backing/views.cpp
  pool/exports.cpp
  pool/neighbours.cpp
  pool/placement/accounts.cpp
  pool/placement/growth_policy.cpp
  pool/placement/miss.cpp
  pool/placement/overflow.cpp
  pool/placement/placer.cpp
  pool/pool.cpp
  pool/residency.cpp
  pool/reuse/captures.cpp
  pool/reuse/context_fences.cpp
  pool/reuse/deferred_frees.cpp
  pool/reuse/free_space.cpp
  pool/reuse/reclaimers.cpp
  pool/reuse/stream_lifetimes.cpp
  pool/reuse/tracked_blocks.cpp
  pool/reuse/use_tracker.cpp
  pool/streams/quota.cpp
  pool/streams/stream_cache.cpp
  pool/streams/stream_table.cpp
  pool/upkeep.cpp
  pool/usage.cpp
  pool/validate.cpp
  pool/warm_path.cpp
  record/flight_window.cpp
  record/recorder.cpp
  record/recording_adaptor.cpp
  record/recording_layer.cpp
  record/row_writer.cpp
  record/trace_file.cpp
  resource/caching_pool.cpp
  resource/default_options.cpp
  resource/default_pinned_resource.cpp
  resource/default_resource.cpp
  resource/defaults.cpp
  resource/device_pool.cpp
  resource/framework.cpp
  resource/idle_release.cpp
  resource/pinned_pool.cpp
  resource/pool_options.cpp
  resource/region_table.cpp
  resource/regions.cpp
  resource/stranded_blocks.cpp
  resource/subpool.cpp
  resource/subpool_set.cpp
  share/channel.cpp
  share/connection.cpp
  share/descriptor.cpp
  share/exporter.cpp
  share/imported_block.cpp
  share/protocol.cpp
  support/errors.cpp
  support/faults.cpp
  support/host_limits.cpp
  support/printable.cpp
  support/size.cpp)

foreach(target millpond millpond_heap)
  millpond_target_defaults(${target})
  target_include_directories(${target} PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
  target_compile_definitions(${target} PRIVATE $<$<BOOL:${MILLPOND_BUILD_TESTS}>:MILLPOND_ASSERTIONS>)
  set_target_properties(${target} PROPERTIES
    POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
endforeach()

# Most of a file's compile time is the standard headers, so each layer is one translation unit.
set_target_properties(millpond millpond_heap PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
if(NOT MILLPOND_UNITY_BUILD)
  set_target_properties(millpond PROPERTIES UNITY_BUILD_MODE GROUP)
  get_target_property(sources millpond SOURCES)
  list(FILTER sources INCLUDE REGEX "[.]cpp$")
  foreach(source IN LISTS sources)
    string(REGEX MATCH "^[^/]+" layer ${source})
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${layer})
  endforeach()
endif()

target_include_directories(millpond PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_include_directories(millpond SYSTEM PRIVATE ${millpond_nvtx_dir})
target_compile_features(millpond PUBLIC cxx_std_17)
# The first saves a jump at each use of a thread-local variable. The second keeps the warm path's
# counters out of vector registers, which costs more than it saves.
target_compile_options(millpond PRIVATE -fno-plt -fno-tree-slp-vectorize)
target_link_libraries(millpond PRIVATE
  $<BUILD_INTERFACE:millpond_cuda_headers> Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(millpond PROPERTIES
  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
# Its exit and fork handlers, and those that graphs call, must outlive any dlclose.
target_link_options(millpond PRIVATE LINKER:-z,nodelete)
