# GoogleTest from the system, from sources (GOOGLETEST_SOURCE, as a cross build needs), or fetched.
set(GOOGLETEST_SOURCE "" CACHE PATH "GoogleTest's sources, to build in place of an installed copy")
if(NOT GOOGLETEST_SOURCE)
  find_package(GTest QUIET)
endif()
if(NOT GTest_FOUND)
  include(FetchContent)
  set(INSTALL_GTEST OFF CACHE BOOL "")
  set(BUILD_GMOCK OFF CACHE BOOL "")
  set(FETCHCONTENT_SOURCE_DIR_GOOGLETEST "${GOOGLETEST_SOURCE}")
  FetchContent_Declare(googletest
    URL https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz)
  get_directory_property(our_options COMPILE_OPTIONS)
  add_compile_options(-w)
  FetchContent_MakeAvailable(googletest)
  set_directory_properties(PROPERTIES COMPILE_OPTIONS "${our_options}")
endif()
find_package(Threads REQUIRED)

add_executable(onnxrnn_tests core_test.cpp engine_test.cpp feedforward_test.cpp int8_test.cpp
               kernels_test.cpp packed_test.cpp pairs_test.cpp program_test.cpp threads_test.cpp)
target_include_directories(onnxrnn_tests PRIVATE .)
target_link_libraries(onnxrnn_tests PRIVATE onnxrnn_program onnxrnn_runtime GTest::gtest_main
                      Threads::Threads)
target_compile_definitions(onnxrnn_tests PRIVATE
                           ONNXRNN_SAVED="${PROJECT_SOURCE_DIR}/tests/python/compatibility/saved")

# Extensions that the machine may lack, with their instructions spelled out.
onnxrnn_add_kernels(onnxrnn_tests emulated_bfloat16 16)
if(TARGET onnxrnn_avx2)
  onnxrnn_add_kernels(onnxrnn_tests emulated_vnni 32 -mavx2 -mfma -mf16c -DONNXRNN_EMULATED_VNNI)
  target_compile_definitions(onnxrnn_tests PRIVATE ONNXRNN_TEST_VNNI)
endif()

# AVX-512's vector width and tiles in AVX2's instructions, so that they are tested on any machine.
option(ONNXRNN_EMULATE_AVX512 "Also test 64-byte vectors without AVX-512 instructions" OFF)
if(ONNXRNN_EMULATE_AVX512 AND TARGET onnxrnn_avx2)
  onnxrnn_add_kernels(onnxrnn_tests emulated 64 -O1 -mavx2 -mfma -mf16c -w)
  onnxrnn_add_kernels(onnxrnn_tests wide_bfloat16 64 -O1 -w)
  target_compile_definitions(onnxrnn_tests PRIVATE ONNXRNN_EMULATED_KERNELS)
endif()

add_test(NAME onnxrnn_tests COMMAND onnxrnn_tests)
