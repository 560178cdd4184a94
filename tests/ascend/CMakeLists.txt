# The Ascend back end on a test double of the vendor's libraries. Neither is ever installed.
file(GLOB sources CONFIGURE_DEPENDS double/*.cc)
add_library(acl_double SHARED ${sources})
target_compile_options(acl_double PRIVATE ${FERRULE_WARNINGS})

# Each of the toolkit's headers that the back end names leads to the double's one.
set(toolkit ${PROJECT_BINARY_DIR}/ascend_toolkit)
set(operators
    add addmm amax amin arange batch_matmul bitwise_and_scalar bitwise_xor_tensor clamp copy cumsum
    div dropout_do_mask dropout_gen_mask eq_scalar erfc exp fill_scalar floor_divide
    fused_infer_attention_score_v3 gather ge_scalar ge_tensor index_select layer_norm log logical_or
    logsoftmax logsoftmax_backward
    lt_tensor masked_fill_scalar mm mul ne_tensor reduce_sum rms_norm rotary_position_embedding
    s_where scatter_pa_kv_cache sigmoid softmax softmax_backward sort swi_glu tanh triu)
list(TRANSFORM operators PREPEND aclnnop/aclnn_)
foreach(header acl/acl aclnn/acl_meta ${operators})
  file(CONFIGURE OUTPUT ${toolkit}/include/${header}.h
       CONTENT "#include \"${CMAKE_CURRENT_SOURCE_DIR}/double/vendor.h\"\n")
endforeach()
target_include_directories(acl_double INTERFACE ${toolkit}/include)
set_target_properties(acl_double PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${toolkit})

ferrule_add_module(doubled_ascend ascend ${FERRULE_ASCEND_SOURCES})
target_compile_options(doubled_ascend PRIVATE ${FERRULE_WARNINGS})
target_link_libraries(doubled_ascend PRIVATE acl_double)

ferrule_add_test_program(ascend_case_runner ../native/case_runner.cc ../native/operators.cc device.cc)
ferrule_add_test_program(ascend_api_test api_test.cc)
ferrule_add_test_program(ascend_double_test double_test.cc)
foreach(program ascend_case_runner ascend_api_test ascend_double_test)
  target_link_libraries(${program} PRIVATE acl_double)
endforeach()
