# Ascend has no kernels of Ferrule's own: its sources are plain C++ that calls the toolkit.
# CANN's operators are a package apart, so look for one of their headers.
set(toolkit $ENV{ASCEND_HOME_PATH})
if(toolkit AND EXISTS ${toolkit}/include/aclnnop/aclnn_scatter_pa_kv_cache.h)
  ferrule_add_module(ferrule_gpu ascend ${FERRULE_ASCEND_SOURCES})
  target_include_directories(ferrule_gpu SYSTEM PRIVATE ${toolkit}/include ${toolkit}/include/aclnn)
  target_compile_options(ferrule_gpu PRIVATE ${FERRULE_WARNINGS})
  foreach(library ascendcl nnopbase opapi_math opapi_nn opapi_transformer)
    target_link_libraries(ferrule_gpu PRIVATE ${toolkit}/lib64/lib${library}.so)
  endforeach()
  set_target_properties(ferrule_gpu PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
endif()
