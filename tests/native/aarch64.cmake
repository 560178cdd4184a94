# Clang for aarch64, on the GCC 16 runtime that make fetches.
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_CXX_COMPILER clang++-22)
set(CMAKE_CXX_COMPILER_TARGET aarch64-conda-linux-gnu)
set(CMAKE_LINKER_TYPE LLD)

cmake_path(SET runtime NORMALIZE ${CMAKE_CURRENT_LIST_DIR}/../../.deps/aarch64-runtime)
set(gcc ${runtime}/lib/gcc/${CMAKE_CXX_COMPILER_TARGET}/16.2.0)
set(CMAKE_SYSROOT ${runtime}/${CMAKE_CXX_COMPILER_TARGET}/sysroot)
set(CMAKE_CXX_FLAGS_INIT --gcc-install-dir=${gcc})
set(CMAKE_BUILD_RPATH ${gcc})
