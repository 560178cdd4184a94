find_package(CUDAToolkit 12 QUIET)
if(NOT CUDAToolkit_FOUND)
  return()
endif()
# Also finds out whether nvcc accepts the host's compiler.
include(CheckLanguage)
set(ENV{PATH} "${CUDAToolkit_BIN_DIR}:$ENV{PATH}")
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  message(WARNING "${CUDAToolkit_NVCC_EXECUTABLE} cannot compile a program: try setting CUDAHOSTCXX")
  unset(CMAKE_CUDA_COMPILER CACHE)
  return()
endif()

# sm_80's code also runs on sm_86 and sm_89. Later GPUs compile sm_90's PTX.
set(CMAKE_CUDA_ARCHITECTURES 80-real 90-real 90-virtual)
if(FERRULE_GPU_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES ${FERRULE_GPU_ARCHITECTURES})
endif()
enable_language(CUDA)

# The runtime is linked statically, so the module needs only a driver, and that only when called.
ferrule_add_module(ferrule_gpu cuda ${FERRULE_GPU_SOURCES})
set_target_properties(ferrule_gpu PROPERTIES CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static)
# Where linear finds cuBLAS, unless PyTorch has loaded it already.
cmake_path(GET CUDA_cublas_LIBRARY PARENT_PATH cublas)
set_target_properties(ferrule_gpu PROPERTIES BUILD_RPATH "${cublas}" INSTALL_RPATH "${cublas}")
target_compile_definitions(ferrule_gpu PRIVATE "FERRULE_GPU_VENDOR=<backends/gpu/vendors/nvidia.h>")
target_compile_options(ferrule_gpu PRIVATE --threads=0)
