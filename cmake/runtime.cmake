# The C runtime, which needs no torch, and the files behind find_package(onnxrnn_runtime).

add_library(onnxrnn_runtime SHARED csrc/runtime/runtime.cpp)
add_library(onnxrnn::runtime ALIAS onnxrnn_runtime)
target_link_libraries(onnxrnn_runtime PRIVATE onnxrnn_program)
# GCC takes a source that a unity build includes for a header, where private bases would be wrong.
target_compile_options(onnxrnn_runtime PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
target_include_directories(onnxrnn_runtime INTERFACE
                           $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/csrc/runtime>
                           $<INSTALL_INTERFACE:include>)
set_target_properties(onnxrnn_runtime PROPERTIES EXPORT_NAME runtime)
if(NOT APPLE)
  # Binding a symbol at its first call would take the loader's lock in the middle of a run.
  target_link_options(onnxrnn_runtime PRIVATE LINKER:--exclude-libs,ALL LINKER:-z,now)
endif()

install(TARGETS onnxrnn_runtime EXPORT onnxrnn_runtime LIBRARY DESTINATION lib)
install(FILES csrc/runtime/onnxrnn.h DESTINATION include)
install(EXPORT onnxrnn_runtime NAMESPACE onnxrnn:: FILE onnxrnn_runtimeConfig.cmake
        DESTINATION lib/cmake/onnxrnn_runtime)
