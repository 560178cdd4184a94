function(ferrule_add_test_program name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE ferrule Threads::Threads)
  target_compile_options(${name} PRIVATE ${FERRULE_WARNINGS})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
endfunction()

ferrule_add_test_program(case_runner case_runner.cc emulated_device.cc)
ferrule_add_test_program(api_test api_test.cc)

ferrule_add_module(empty_backend hip empty_backend.cc)
set_target_properties(empty_backend PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
target_compile_definitions(api_test PRIVATE EMPTY_BACKEND_FOLDER="${CMAKE_CURRENT_BINARY_DIR}")
add_dependencies(api_test empty_backend)
