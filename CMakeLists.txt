cmake_minimum_required(VERSION 4.4)
project(Ferrule VERSION 0.1.0 DESCRIPTION "Operators for transformer inference and training"
        LANGUAGES CXX)

set(least_GNU 16)
set(least_Clang 22)
if(CMAKE_CXX_COMPILER_VERSION VERSION_LESS "${least_${CMAKE_CXX_COMPILER_ID}}")
  message(FATAL_ERROR "Ferrule needs GCC ${least_GNU} or Clang ${least_Clang}, but "
                      "${CMAKE_CXX_COMPILER} is ${CMAKE_CXX_COMPILER_VERSION}: set CXX")
endif()

option(FERRULE_PYTHON "Build the Python extension" OFF)
option(FERRULE_NATIVE_TESTS "Build the case runner and the C++ tests" OFF)
option(FERRULE_EMULATOR "Build the GPU emulator, for tests, in place of a GPU back end" OFF)
option(FERRULE_ASCEND_DOUBLE "Build the Ascend back end on its test double" OFF)
option(FERRULE_EXAMPLES "Build the C and C++ examples" OFF)
option(FERRULE_WERROR "Treat warnings as errors" OFF)
set(FERRULE_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")
set(FERRULE_CPU_TARGETS "AVX3_ZEN4;AVX3;AVX2" CACHE STRING
    "Highway targets to compile, where the processor family has them, beside its baseline")
set(FERRULE_X86_BASELINE "" CACHE STRING "Options that raise x86's baseline from SSE2")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 23)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${FERRULE_WERROR})
set(FERRULE_WARNINGS -Wall -Wextra -Wshadow -Wno-missing-field-initializers)
if(FERRULE_SANITIZE)
  add_compile_options(-fsanitize=${FERRULE_SANITIZE} -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=${FERRULE_SANITIZE})
endif()

add_link_options(LINKER:--enable-new-dtags)  # So that LD_LIBRARY_PATH comes first.
if(FERRULE_PYTHON)
  # A wheel meets whichever C++ runtime its Python has loaded, which is often older than GCC's.
  add_link_options(-static-libstdc++ LINKER:--exclude-libs,libstdc++.a)
endif()

include(GNUInstallDirs)
include(cmake/Dependencies.cmake)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cc)
file(GLOB FERRULE_ASCEND_SOURCES CONFIGURE_DEPENDS src/backends/ascend/*.cc src/ops/*/ascend*.cc)
list(REMOVE_ITEM sources ${FERRULE_ASCEND_SOURCES})
add_library(ferrule SHARED ${sources})
add_library(Ferrule::ferrule ALIAS ferrule)
target_include_directories(ferrule
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
         $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>
  PRIVATE src)
target_link_libraries(ferrule PRIVATE hwy::hwy Threads::Threads ${CMAKE_DL_LIBS})

list(TRANSFORM FERRULE_CPU_TARGETS PREPEND HWY_ OUTPUT_VARIABLE targets)
list(APPEND targets HWY_SSE2 HWY_NEON_WITHOUT_AES HWY_EMU128)
list(JOIN targets "|" targets)
target_compile_definitions(ferrule PRIVATE
  FERRULE_VERSION="${PROJECT_VERSION}" "HWY_DISABLED_TARGETS=(~(${targets}))")
# Without contraction, every multiply-add is one that the source asks for, on every path alike.
target_compile_options(ferrule PRIVATE ${FERRULE_WARNINGS} -ffp-contract=off -fno-math-errno -fno-plt)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  target_compile_options(ferrule PRIVATE ${FERRULE_X86_BASELINE})
endif()
# The loops are shaped by hand. Each of these passes undoes some of that: it stalls the code between
# tiles, serialises interleaved steps, or spills the inner loop's constants.
set(FERRULE_GCC_TUNING -fno-tree-slp-vectorize -fno-tree-ter -fno-split-loops -fno-unswitch-loops
    CACHE STRING "Options that only GCC knows")
target_compile_options(ferrule PRIVATE "$<$<CXX_COMPILER_ID:GNU>:${FERRULE_GCC_TUNING}>")
# nodelete: the pool's threads outlive a dlclose. as-needed: a build with one target, as on Arm,
# needs no libhwy.
target_link_options(ferrule PRIVATE
  LINKER:-z,nodelete LINKER:--as-needed LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map)
set_target_properties(ferrule PROPERTIES SOVERSION 0 INSTALL_RPATH $ORIGIN/ferrule)

include(cmake/Gpu.cmake)
include(cmake/Install.cmake)
if(FERRULE_PYTHON)
  add_subdirectory(bindings)
endif()
if(FERRULE_NATIVE_TESTS)
  add_subdirectory(tests/native)
  add_subdirectory(tests/fuzz)
endif()
if(FERRULE_EMULATOR)
  add_subdirectory(tests/emulator)
endif()
if(FERRULE_ASCEND_DOUBLE)
  add_subdirectory(tests/ascend)
endif()
if(FERRULE_EXAMPLES)
  add_subdirectory(examples)
endif()
