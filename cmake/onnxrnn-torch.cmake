# Defines onnxrnn::torch, LibTorch's CPU libraries, from ONNXRNN_TORCH_ROOT: a torch package or a
# LibTorch folder. Torch's own CMake package is not used, as a CUDA build of it demands the toolkit.

# Conda keeps the libraries and headers in the environment's own folders, above site-packages.
set(onnxrnn_torch_prefixes "${ONNXRNN_TORCH_ROOT}" "${ONNXRNN_TORCH_ROOT}/../../../..")
find_path(ONNXRNN_TORCH_INCLUDE ATen/ATen.h PATHS ${onnxrnn_torch_prefixes} PATH_SUFFIXES include
          NO_DEFAULT_PATH NO_CACHE REQUIRED)

add_library(onnxrnn::torch INTERFACE IMPORTED)
target_include_directories(onnxrnn::torch INTERFACE "${ONNXRNN_TORCH_INCLUDE}"
                           "${ONNXRNN_TORCH_INCLUDE}/torch/csrc/api/include")
target_compile_features(onnxrnn::torch INTERFACE cxx_std_20)
foreach(name torch_cpu c10)
  find_library(onnxrnn_${name}_library ${name} PATHS ${onnxrnn_torch_prefixes} PATH_SUFFIXES lib
               NO_DEFAULT_PATH NO_CACHE REQUIRED)
  target_link_libraries(onnxrnn::torch INTERFACE "${onnxrnn_${name}_library}")
endforeach()
