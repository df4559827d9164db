cmake_minimum_required(VERSION 3.24)
file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(onnxrnn VERSION ${version} LANGUAGES CXX)

option(ONNXRNN_OPS "Build the operators and the Python module; without them torch is not needed" ON)
option(ONNXRNN_TESTS "Build the GoogleTest suite" OFF)
option(ONNXRNN_BASELINE_ONLY "Leave out the AVX2 and AVX-512 kernels" OFF)
option(ONNXRNN_EMULATE_BFLOAT16 "Run the bfloat16 products, slowly, with the AVX2 kernels" OFF)
option(ONNXRNN_WERROR "Treat warnings as errors" OFF)
set(ONNXRNN_SANITIZE "" CACHE STRING "A list for -fsanitize=, such as address,undefined")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# Headers take most of a file's time, so each library is compiled as one unit. Names that are private
# to a file must therefore differ within a library.
option(CMAKE_UNITY_BUILD "Compile each library as one unit; without it, small changes build faster" ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
endif()

add_compile_options(-Wall -Wextra -Wno-psabi $<$<BOOL:${ONNXRNN_WERROR}>:-Werror>
                    "-ffile-prefix-map=${PROJECT_SOURCE_DIR}/=")
set(kernel_options -O2)
if(ONNXRNN_SANITIZE)
  # Checks on each local array and pointer keep the unrolled tiles out of registers, and then they
  # take many minutes to compile. AddressSanitizer still checks every access to a buffer.
  set(kernel_options -fno-sanitize-address-use-after-scope
      -fno-sanitize=null,alignment,pointer-overflow,object-size)
  # The checks are the same at -O1, which compiles a third faster.
  add_compile_options(-O1 -fsanitize=${ONNXRNN_SANITIZE} -fno-sanitize-recover=all)
  add_compile_definitions(ONNXRNN_EXACT_SCRATCH)
  add_link_options(-fsanitize=${ONNXRNN_SANITIZE})
endif()
include_directories(csrc)

add_library(onnxrnn_core STATIC csrc/core/activation.cpp csrc/core/layer.cpp csrc/core/shape.cpp)

add_library(onnxrnn_cpu STATIC csrc/cpu/backward.cpp csrc/cpu/forward.cpp
            csrc/cpu/instruction_set.cpp csrc/cpu/job.cpp csrc/cpu/packed.cpp csrc/cpu/plan.cpp
            csrc/cpu/scratch.cpp csrc/cpu/stored_panel.cpp csrc/cpu/tiny_job.cpp)
target_link_libraries(onnxrnn_cpu PUBLIC onnxrnn_core)

add_library(onnxrnn_feedforward STATIC csrc/feedforward/form.cpp csrc/feedforward/format.cpp
            csrc/feedforward/run.cpp)
target_link_libraries(onnxrnn_feedforward PUBLIC onnxrnn_cpu)

add_library(onnxrnn_program STATIC csrc/program/format.cpp csrc/program/loop.cpp
            csrc/program/reader.cpp csrc/program/run.cpp)
target_link_libraries(onnxrnn_program PUBLIC onnxrnn_feedforward)

# Compiles the kernels into `target`, in the namespace `name`, with the remaining arguments as flags.
# They are always optimised: a standard function left out of line could be the copy that the linker
# keeps for every instruction set.
function(onnxrnn_add_kernels target name vector_bytes)
  set(sources cpu/kernels/int8.cpp)
  if(name MATCHES "bfloat16")  # an extension, which serves one kind of product
    set(sources cpu/kernels/pairs.cpp)
  elseif(NOT name MATCHES "dot_product|vnni")
    list(APPEND sources cpu/kernel_set.cpp cpu/kernels/arrays.cpp cpu/kernels/windows.cpp)
  endif()
  list(TRANSFORM sources PREPEND ${PROJECT_SOURCE_DIR}/csrc/)
  add_library(onnxrnn_${name} OBJECT ${sources})
  set_target_properties(onnxrnn_${name} PROPERTIES UNITY_BUILD OFF)  # their headers are light
  target_compile_definitions(onnxrnn_${name} PRIVATE ONNXRNN_ISA=${name}
                             ONNXRNN_ISA_NAME="${name}" ONNXRNN_VECTOR_BYTES=${vector_bytes})
  target_compile_options(onnxrnn_${name} PRIVATE ${kernel_options} -ffp-contract=off ${ARGN})
  target_sources(${target} PRIVATE $<TARGET_OBJECTS:onnxrnn_${name}>)
endfunction()

onnxrnn_add_kernels(onnxrnn_cpu baseline 16)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND NOT ONNXRNN_BASELINE_ONLY)
  target_compile_definitions(onnxrnn_cpu PRIVATE ONNXRNN_X86_KERNELS)
  onnxrnn_add_kernels(onnxrnn_cpu avx2 32 -mavx2 -mfma -mf16c)
  set(avx512 -mavx512f -mavx512vl -mavx512bw -mavx512dq -mfma -mf16c)
  onnxrnn_add_kernels(onnxrnn_cpu avx512 64 ${avx512})
  onnxrnn_add_kernels(onnxrnn_cpu dot_product 64 ${avx512} -mavx512vnni)
  onnxrnn_add_kernels(onnxrnn_cpu avx_vnni 32 -mavx2 -mfma -mf16c -mavxvnni)
  if(ONNXRNN_EMULATE_BFLOAT16)
    target_compile_definitions(onnxrnn_cpu PRIVATE ONNXRNN_EMULATE_BFLOAT16)
    onnxrnn_add_kernels(onnxrnn_cpu bfloat16 32 -mavx2 -mfma -mf16c)
  else()
    onnxrnn_add_kernels(onnxrnn_cpu bfloat16 64 ${avx512} -mavx512bf16)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64" AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
  target_compile_definitions(onnxrnn_cpu PRIVATE ONNXRNN_ARM_KERNELS)
  onnxrnn_add_kernels(onnxrnn_cpu dot_product 16 -march=armv8.2-a+dotprod)
endif()

include(cmake/runtime.cmake)

if(ONNXRNN_OPS)
  include(cmake/operators.cmake)
endif()

if(ONNXRNN_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
