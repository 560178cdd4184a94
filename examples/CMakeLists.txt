# Against an installed Ferrule: cmake -S examples -B build/examples -DCMAKE_PREFIX_PATH=PREFIX
cmake_minimum_required(VERSION 4.4)
project(FerruleExamples LANGUAGES C CXX)

if(PROJECT_IS_TOP_LEVEL)
  find_package(Ferrule REQUIRED)
endif()

add_executable(softmax_c softmax.c)
target_link_libraries(softmax_c PRIVATE Ferrule::ferrule)
set_target_properties(softmax_c PROPERTIES C_STANDARD 23 C_EXTENSIONS OFF)

add_executable(decode_step decode_step.cc)
target_link_libraries(decode_step PRIVATE Ferrule::ferrule)
target_compile_features(decode_step PRIVATE cxx_std_23)
