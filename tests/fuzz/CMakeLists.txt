set(sources fuzz.cc hostile.cc valid_calls.cc ../native/operators.cc ../native/emulated_device.cc)
ferrule_add_test_program(seeded_fuzzer seeded.cc ${sources})

# Only the library is instrumented for coverage, so that its branches alone guide the search.
if(CMAKE_CXX_COMPILER_ID STREQUAL Clang AND FERRULE_SANITIZE)
  ferrule_add_test_program(guided_fuzzer guided.cc ${sources})
  target_compile_options(ferrule PRIVATE -fsanitize=fuzzer-no-link -fno-sanitize-coverage=trace-cmp)
  target_link_options(guided_fuzzer PRIVATE -fsanitize=fuzzer)
else()
  add_library(guided_fuzzer OBJECT EXCLUDE_FROM_ALL guided.cc)  # For clang-tidy.
  target_link_libraries(guided_fuzzer PRIVATE ferrule)
endif()
