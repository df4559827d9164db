cmake_minimum_required(VERSION 3.24)
project(onnxrnn_examples LANGUAGES CXX)

find_package(onnxrnn REQUIRED)

add_executable(run_package run_package.cpp)
target_link_libraries(run_package PRIVATE onnxrnn::onnxrnn)

if(onnxrnn_TORCH_VERSION VERSION_LESS 2.16)  # which has no TorchScript
  add_executable(run_model run_model.cpp)
  target_link_libraries(run_model PRIVATE onnxrnn::onnxrnn)
endif()
