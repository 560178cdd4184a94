# Uses the system's Highway and DLPack if they are new enough, and otherwise pinned copies, which
# are fetched once. With FERRULE_DEPS_DIR filled, a build needs no network.
set(FERRULE_DEPS_DIR "${PROJECT_SOURCE_DIR}/.deps" CACHE PATH "Where fetched dependencies go")

if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  set(conda_platform linux-aarch64)
else()
  set(conda_platform linux-64)
endif()

function(ferrule_fetch platform prefix pinned)
  message(STATUS "Fetching ${pinned} from conda-forge")
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" "${PROJECT_SOURCE_DIR}/tools/fetch.py" ${platform} "${prefix}"
            ${pinned}
    COMMAND_ERROR_IS_FATAL ANY)
endfunction()

find_package(Threads REQUIRED)

set(prefix "${FERRULE_DEPS_DIR}/${conda_platform}/hwy")
find_package(hwy 1.4 CONFIG QUIET PATHS "${prefix}" NO_CMAKE_FIND_ROOT_PATH)
if(NOT hwy_FOUND)
  ferrule_fetch(${conda_platform} "${prefix}" libhwy==1.4.0)
  find_package(hwy 1.4 CONFIG REQUIRED PATHS "${prefix}" NO_CMAKE_FIND_ROOT_PATH)
endif()

# DLPack's own package file gives every release one version, so look at the header itself.
function(ferrule_has_exchange_api result directory)
  file(STRINGS "${directory}/dlpack/dlpack.h" found REGEX DLPackExchangeAPIHeader)
  if(NOT found)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

if(FERRULE_PYTHON)
  set(prefix "${FERRULE_DEPS_DIR}/dlpack")
  find_path(DLPACK_INCLUDE_DIR dlpack/dlpack.h PATHS "${prefix}/include"
            VALIDATOR ferrule_has_exchange_api NO_CMAKE_FIND_ROOT_PATH NO_CACHE)
  if(NOT DLPACK_INCLUDE_DIR)
    ferrule_fetch(linux-64 "${prefix}" dlpack==1.3)  # One header, the same on every platform.
    set(DLPACK_INCLUDE_DIR "${prefix}/include")
  endif()
endif()

# Installs a fetched Highway, which the system does not have, where libferrule looks for it.
function(ferrule_bundle_highway destination)
  cmake_path(IS_PREFIX FERRULE_DEPS_DIR "${hwy_DIR}" NORMALIZE fetched)
  if(fetched)
    get_target_property(library hwy::hwy LOCATION)
    install(FILES "${library}" DESTINATION ${destination} RENAME libhwy.so.1 ${ARGN})
    install(FILES "${hwy_DIR}/../../../info/licenses/LICENSE" DESTINATION ${destination}
            RENAME libhwy.LICENSE ${ARGN})
  endif()
endfunction()
