cmake_minimum_required(VERSION 3.24)
project(onnxrnn_c_example LANGUAGES C)

find_package(onnxrnn_runtime REQUIRED)

add_executable(detect_speech detect_speech.c)
target_link_libraries(detect_speech PRIVATE onnxrnn::runtime)
