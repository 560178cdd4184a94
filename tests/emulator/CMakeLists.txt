# The GPU sources on the CPU, as modules that stand in for the real ones. They are never installed.
set(prefix "${FERRULE_DEPS_DIR}/${conda_platform}/boost")
find_package(boost_context CONFIG QUIET PATHS "${prefix}")
if(NOT boost_context_FOUND)
  ferrule_fetch(${conda_platform} "${prefix}" "libboost==1.91.0;libboost-headers==1.91.0;libboost-devel==1.91.0")
  find_package(boost_context CONFIG REQUIRED PATHS "${prefix}")
endif()

function(emulate target vendor)
  set_target_properties(${target} PROPERTIES CXX_STANDARD 17)
  target_include_directories(${target} PRIVATE . ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  target_compile_definitions(${target} PRIVATE
    FERRULE_GPU_VENDOR=<emulated_vendor.h> FERRULE_EMULATED_VENDOR=k${vendor}
    FERRULE_EMULATED_MODULE="$<TARGET_FILE:${target}>")
  # A misaligned vector access is a fault on a GPU, so that check is on in every build.
  set(alignment -fsanitize=alignment -fno-sanitize-recover=alignment)
  target_compile_options(${target} PRIVATE
    ${FERRULE_WARNINGS} -Wno-unknown-pragmas -fno-strict-aliasing -fno-math-errno ${alignment})
  target_link_options(${target} PRIVATE ${alignment})
  target_link_libraries(${target} PRIVATE Boost::context)
endfunction()

set_source_files_properties(${FERRULE_GPU_SOURCES} planted_faults.cu PROPERTIES LANGUAGE CXX)
ferrule_add_test_program(gpu_api_test api_test.cc)

set(machine fibers.cc streams.cc tensor_cores.cc)
# Nearly all of attention's time is here, in loops that touch only their own arrays.
set_source_files_properties(tensor_cores.cc PROPERTIES COMPILE_OPTIONS "-O3;-fno-sanitize=all")
set(vendors Nvidia Metax)
set(backends cuda metax)
foreach(vendor backend IN ZIP_LISTS vendors backends)
  ferrule_add_module(emulated_${backend} ${backend} ${FERRULE_GPU_SOURCES} blas.cc ${machine})
  emulate(emulated_${backend} ${vendor})
  add_executable(planted_faults_${backend} planted_faults.cu ${machine})
  emulate(planted_faults_${backend} ${vendor})
  set_target_properties(planted_faults_${backend} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
endforeach()
