millpond_add_test(trace_test SOURCES log_forms_test.cpp script_test.cpp LIBRARIES millpond_trace)
