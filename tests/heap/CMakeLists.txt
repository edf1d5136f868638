millpond_add_test(heap_test LIBRARIES millpond_heap SOURCES heap_test.cpp tables_test.cpp)
