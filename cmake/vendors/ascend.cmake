# Ascend has no kernels of Ferrule's own: its sources are plain C++ that calls the toolkit.
set(toolkit $ENV{ASCEND_HOME_PATH})
if(toolkit AND EXISTS ${toolkit}/include/acl/acl.h)
  ferrule_add_module(ferrule_gpu ascend ${FERRULE_ASCEND_SOURCES})
  target_include_directories(ferrule_gpu SYSTEM PRIVATE ${toolkit}/include ${toolkit}/include/aclnn)
  target_compile_options(ferrule_gpu PRIVATE ${FERRULE_WARNINGS})
  foreach(library ascendcl nnopbase opapi_math opapi_nn opapi_transformer)
    string(REGEX REPLACE "_.*" "" unsplit ${library})
    find_library(FERRULE_${library} NAMES ${library} ${unsplit} PATHS ${toolkit}/lib64
                 NO_DEFAULT_PATH REQUIRED)
    target_link_libraries(ferrule_gpu PRIVATE ${FERRULE_${library}})
  endforeach()
  set_target_properties(ferrule_gpu PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
endif()
