# The operator library, the Python module, and their installation into the Python package.

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)

function(ask_python variable statement)
  execute_process(COMMAND ${Python_EXECUTABLE} -c "${statement}" OUTPUT_VARIABLE answer
                  OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} "${answer}" PARENT_SCOPE)
endfunction()

ask_python(pybind11_DIR "import pybind11; print(pybind11.get_cmake_dir())")
find_package(pybind11 CONFIG REQUIRED)

# Importing torch is slow, and warns in a build environment, which has no NumPy.
ask_python(ONNXRNN_TORCH_ROOT
  "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])")
file(STRINGS "${ONNXRNN_TORCH_ROOT}/version.py" torch_version_line REGEX "^__version__ = ")
string(REGEX MATCH "[0-9][^'\"]*" ONNXRNN_TORCH_VERSION "${torch_version_line}")
include(cmake/onnxrnn-torch.cmake)

add_library(onnxrnn SHARED
  csrc/ops/autocast.cpp csrc/ops/autograd.cpp csrc/ops/call.cpp csrc/ops/composite.cpp
  csrc/ops/definitions.cpp csrc/ops/feedforward.cpp csrc/ops/functorch.cpp csrc/ops/fused.cpp
  csrc/ops/inference_lstm.cpp csrc/ops/lengths.cpp csrc/ops/library.cpp csrc/ops/machine.cpp
  csrc/ops/meta.cpp csrc/ops/packed.cpp csrc/ops/route.cpp
  csrc/program_ops/loop.cpp csrc/program_ops/program.cpp
  csrc/portable/aten_route.cpp csrc/portable/cells.cpp csrc/portable/steps.cpp)
target_link_libraries(onnxrnn PRIVATE onnxrnn_program onnxrnn::torch)
# Wheels date their files alike, so another torch must change the command to cause a rebuild.
target_compile_definitions(onnxrnn PRIVATE ONNXRNN_TORCH_VERSION="${ONNXRNN_TORCH_VERSION}")
get_filename_component(torch_include "${ONNXRNN_TORCH_INCLUDE}" ABSOLUTE)  # no trailing slash
target_compile_options(onnxrnn PRIVATE "-ffile-prefix-map=${torch_include}/=")

pybind11_add_module(_C NO_EXTRAS csrc/python/arrays.cpp csrc/python/autograd_graph.cpp
                    csrc/python/module.cpp csrc/python/package.cpp csrc/python/probe.cpp
                    csrc/python/shortcut.cpp)
find_library(torch_python_library torch_python PATHS ${onnxrnn_torch_prefixes} PATH_SUFFIXES lib
             NO_DEFAULT_PATH NO_CACHE REQUIRED)
target_link_libraries(_C PRIVATE onnxrnn_core onnxrnn onnxrnn::torch "${torch_python_library}")
target_compile_definitions(_C PRIVATE
  ONNXRNN_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
foreach(directory IN LISTS pybind11_INCLUDE_DIRS Python_INCLUDE_DIRS torch_include)
  target_compile_options(_C PRIVATE "-ffile-prefix-map=${directory}/=")
endforeach()

if(APPLE)
  set(origin @loader_path)
else()
  set(origin $ORIGIN)
endif()
set_target_properties(onnxrnn PROPERTIES INSTALL_RPATH "${origin}/../../torch/lib")
set_target_properties(_C PROPERTIES INSTALL_RPATH "${origin}/lib")

# The install prefix is the package's folder.
file(CONFIGURE OUTPUT _built_with.py CONTENT [[
"""Written by the build."""

VERSION = "@PROJECT_VERSION@"
TORCH = "@ONNXRNN_TORCH_VERSION@"
LIBRARY = "@CMAKE_SHARED_LIBRARY_PREFIX@onnxrnn@CMAKE_SHARED_LIBRARY_SUFFIX@"
RUNTIME = "@CMAKE_SHARED_LIBRARY_PREFIX@onnxrnn_runtime@CMAKE_SHARED_LIBRARY_SUFFIX@"
]] @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/_built_with.py DESTINATION .)
install(TARGETS _C LIBRARY DESTINATION .)
install(TARGETS onnxrnn LIBRARY DESTINATION lib)
include(cmake/package.cmake)
