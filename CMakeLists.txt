cmake_minimum_required(VERSION 3.18)
project(tvm_ep C)

# The plugin links only the system's own libraries. ORT hands it a table of functions, and so does Python.
set(NATIVE tvm_ep/runtime/native)
file(GLOB SOURCES CONFIGURE_DEPENDS ${NATIVE}/*/*.c)
if(WIN32)
  list(FILTER SOURCES EXCLUDE REGEX "/linux[^/]*$")
else()
  list(FILTER SOURCES EXCLUDE REGEX "/windows[^/]*$")
endif()

add_library(tvm_ep MODULE ${SOURCES})
set_target_properties(tvm_ep PROPERTIES C_STANDARD 11 C_VISIBILITY_PRESET hidden)
target_include_directories(tvm_ep PRIVATE ${NATIVE})
target_compile_definitions(tvm_ep PRIVATE TVM_EP_VERSION="${SKBUILD_PROJECT_VERSION}")
target_compile_options(tvm_ep PRIVATE -Wall -Wvla)
target_link_libraries(tvm_ep PRIVATE m)
# It installs a signal handler, so it must stay in memory when ORT unloads it.
target_link_options(tvm_ep PRIVATE LINKER:-z,nodelete)
install(TARGETS tvm_ep DESTINATION tvm_ep.libs)

# An editable install reads the logs from the checkout.
install(DIRECTORY tuning_logs DESTINATION tvm_ep)
