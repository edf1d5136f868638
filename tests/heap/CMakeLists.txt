millpond_add_test(heap_test LIBRARIES millpond_heap SOURCES heap_test.cpp tables_test.cpp)

# As for pool_test.
set_target_properties(heap_test PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
