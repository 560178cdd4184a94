find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module NumPy)
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_DIR OUTPUT_STRIP_TRAILING_WHITESPACE
                COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cc)
nanobind_add_module(_native LTO NOMINSIZE NB_SUPPRESS_WARNINGS ${sources})
target_include_directories(_native SYSTEM PRIVATE ${DLPACK_INCLUDE_DIR})
target_link_libraries(_native PRIVATE ferrule Python::NumPy ${CMAKE_DL_LIBS})
target_compile_options(_native PRIVATE ${FERRULE_WARNINGS} -fno-plt)
set_target_properties(_native PROPERTIES INSTALL_RPATH $ORIGIN/lib)

set(in_wheel COMPONENT python EXCLUDE_FROM_ALL)
install(TARGETS _native DESTINATION ferrule ${in_wheel})
install(TARGETS ferrule LIBRARY DESTINATION ferrule/lib NAMELINK_SKIP ${in_wheel})
ferrule_bundle_highway(ferrule/lib/ferrule ${in_wheel})
if(TARGET ferrule_gpu)
  install(TARGETS ferrule_gpu DESTINATION ferrule/lib/ferrule ${in_wheel})
endif()

# The licences of what is compiled into the extension. robin-map's heads its header.
file(GLOB nanobind_licence ${nanobind_DIR}/../../nanobind-*.dist-info/licenses/LICENSE)
file(READ ${nanobind_DIR}/../ext/robin_map/include/tsl/robin_map.h header)
string(REGEX MATCH "^[^#]*" notice "${header}")
file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/robin-map "${notice}")
set(as_licence DESTINATION ferrule/licenses ${in_wheel})
install(FILES ${nanobind_licence} RENAME nanobind ${as_licence})
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/robin-map ${as_licence})
install(FILES ${PROJECT_SOURCE_DIR}/LICENSE RENAME dlpack ${as_licence})  # Also Apache 2.0.
if(CMAKE_CUDA_COMPILER)  # Its runtime is linked statically.
  file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/cuda-runtime
       "The CUDA module holds NVIDIA's CUDA runtime, under https://docs.nvidia.com/cuda/eula/\n")
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/cuda-runtime ${as_licence})
endif()
