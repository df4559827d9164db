# Installs the files behind find_package(onnxrnn). They hold no path of the build machine.

include(CMakePackageConfigHelpers)

string(REGEX MATCH "^[0-9]+\\.[0-9]+" ONNXRNN_TORCH_MINOR "${ONNXRNN_TORCH_VERSION}")
set(package_files "${PROJECT_BINARY_DIR}/package")
configure_file(cmake/onnxrnnConfig.cmake.in "${package_files}/onnxrnnConfig.cmake" @ONLY)
write_basic_package_version_file("${package_files}/onnxrnnConfigVersion.cmake"
                                 COMPATIBILITY SameMinorVersion)
install(FILES "${package_files}/onnxrnnConfig.cmake" "${package_files}/onnxrnnConfigVersion.cmake"
              cmake/onnxrnn-torch.cmake
        DESTINATION lib/cmake/onnxrnn COMPONENT package)
