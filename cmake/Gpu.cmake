# Builds one vendor's device back end as a module. Each vendor has a file in vendors/ beside this one.
set(FERRULE_GPU auto CACHE STRING "The vendor: nvidia, metax, hip, ascend, none, or auto for the one found")
set(FERRULE_GPU_ARCHITECTURES "" CACHE STRING "What to compile for, if not the vendor's default")

file(GLOB_RECURSE FERRULE_GPU_SOURCES CONFIGURE_DEPENDS src/*.cu)

# A module under the name and in the folder where libferrule looks for `backend`.
function(ferrule_add_module target backend)
  add_library(${target} MODULE ${ARGN})
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ferrule_${backend}-${PROJECT_VERSION}
                        LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/ferrule LINKER_LANGUAGE CXX)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(${target} PRIVATE ${CMAKE_DL_LIBS})
  target_link_options(${target} PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map)
endfunction()

# For a vendor whose compiler CMake does not know. The arguments after `runtime` are its command.
function(ferrule_add_gpu_module vendor runtime)
  foreach(source IN LISTS FERRULE_GPU_SOURCES)
    file(RELATIVE_PATH name ${PROJECT_SOURCE_DIR}/src ${source})
    string(MAKE_C_IDENTIFIER ${name} object)
    set(object ${PROJECT_BINARY_DIR}/${vendor}_${object}.o)
    add_custom_command(
      OUTPUT ${object} DEPENDS ${source} DEPFILE ${object}.d COMMENT "Compiling ${name}" VERBATIM
      COMMAND ${ARGN} -std=c++17 -O3 -fPIC $<$<BOOL:${FERRULE_WERROR}>:-Werror>
              -I${PROJECT_SOURCE_DIR}/include -I${PROJECT_SOURCE_DIR}/src
              "-DFERRULE_GPU_VENDOR=<backends/gpu/vendors/${vendor}.h>"
              -MD -MF ${object}.d -c ${source} -o ${object} COMMAND_EXPAND_LISTS)
    list(APPEND objects ${object})
  endforeach()
  ferrule_add_module(ferrule_gpu ${vendor} ${objects})
  target_link_libraries(ferrule_gpu PRIVATE ${runtime})
  set_target_properties(ferrule_gpu PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
endfunction()

# A vendor's file adds the target ferrule_gpu if it finds the toolkit. MetaX goes first, as its
# toolkit can also pose as NVIDIA's.
string(TOLOWER "${FERRULE_GPU}" wanted)
if(wanted STREQUAL auto)
  set(vendors metax nvidia ascend)
elseif(wanted STREQUAL none OR NOT FERRULE_GPU)
  set(vendors)
elseif(EXISTS ${CMAKE_CURRENT_LIST_DIR}/vendors/${wanted}.cmake)
  set(vendors ${wanted})
else()
  message(FATAL_ERROR "FERRULE_GPU is '${FERRULE_GPU}', expected nvidia, metax, hip, ascend, none or auto")
endif()
set(built none)
foreach(vendor IN LISTS vendors)
  include(${CMAKE_CURRENT_LIST_DIR}/vendors/${vendor}.cmake)
  if(TARGET ferrule_gpu)
    set(built ${vendor})
    break()
  elseif(NOT wanted STREQUAL auto)
    message(FATAL_ERROR "FERRULE_GPU is ${vendor}, but no working toolkit for it was found: "
                        "see docs/backends.md")
  endif()
endforeach()
message(STATUS "Ferrule's GPU back end: ${built}")
