# operators.cc's list: every struct of arguments in ferrule.h. X_tensor is filled from argument X.
set(header ${PROJECT_SOURCE_DIR}/include/ferrule/ferrule.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${header})
file(READ ${header} text)
string(REGEX REPLACE "/\\*([^*]|\\*[^/])*\\*/|size_t struct_size;" "" text "${text}")
string(REGEX REPLACE "[^;{}]* ([a-z_]+);" " FIELD(\\1, \\1)" text "${text}")
string(REGEX MATCHALL "ferrule_[a-z_]+_args {[^}]*}" structs "${text}")
list(TRANSFORM structs REPLACE "ferrule_([a-z_]+)_args {([^}]*)}" "OPERATOR(\\1,\\2)")
list(JOIN structs "\n" text)
string(REPLACE "_tensor)" ")" text "${text}")
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/generated/operators.inc CONTENT "${text}\n")

function(ferrule_add_test_program name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE ferrule Threads::Threads)
  target_include_directories(${name} PRIVATE ${PROJECT_BINARY_DIR}/generated)
  target_compile_options(${name} PRIVATE ${FERRULE_WARNINGS})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
endfunction()

ferrule_add_test_program(case_runner case_runner.cc operators.cc emulated_device.cc)
ferrule_add_test_program(stress_runner case_runner.cc operators.cc stress.cc)
ferrule_add_test_program(api_test api_test.cc)

add_library(c_abi OBJECT EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/benchmarks/c_abi.cc)  # For clang-tidy.
target_link_libraries(c_abi PRIVATE ferrule)

ferrule_add_module(empty_backend hip empty_backend.cc)
set_target_properties(empty_backend PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
target_compile_definitions(api_test PRIVATE EMPTY_BACKEND_FOLDER="${CMAKE_CURRENT_BINARY_DIR}")
add_dependencies(api_test empty_backend)
