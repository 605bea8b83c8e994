cmake_minimum_required(VERSION 3.18)
project(tvm_ep C)

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python_EXECUTABLE} -m tvm_ffi.config --includedir
  OUTPUT_VARIABLE TVM_FFI_INCLUDE OUTPUT_STRIP_TRAILING_WHITESPACE)

# The shim links neither ORT, which hands it a table of functions, nor tvm-ffi, which is loaded first.
file(GLOB SOURCES tvm_ep/runtime/native/*.c)
add_library(shim MODULE ${SOURCES})
set_target_properties(shim PROPERTIES C_STANDARD 11 C_VISIBILITY_PRESET hidden)
target_compile_options(shim PRIVATE -Wall)
target_compile_definitions(shim PRIVATE TVM_EP_VERSION="${SKBUILD_PROJECT_VERSION}")
target_include_directories(shim PRIVATE ${TVM_FFI_INCLUDE})
install(TARGETS shim DESTINATION tvm_ep/provider)

# An editable install reads the logs from the checkout.
install(DIRECTORY tuning_logs DESTINATION tvm_ep)
