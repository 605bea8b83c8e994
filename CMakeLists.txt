cmake_minimum_required(VERSION 3.18)
project(tvm_ep C)

# The plugin links only libc and libm. ORT hands it a table of functions, and so does Python.
file(GLOB SOURCES CONFIGURE_DEPENDS tvm_ep/runtime/native/*.c)
add_library(tvm_ep MODULE ${SOURCES})
set_target_properties(tvm_ep PROPERTIES C_STANDARD 11 C_VISIBILITY_PRESET hidden)
target_compile_options(tvm_ep PRIVATE -Wall)
target_compile_definitions(tvm_ep PRIVATE TVM_EP_VERSION="${SKBUILD_PROJECT_VERSION}")
target_link_libraries(tvm_ep PRIVATE m)
install(TARGETS tvm_ep DESTINATION tvm_ep.libs)

# An editable install reads the logs from the checkout.
install(DIRECTORY tuning_logs DESTINATION tvm_ep)
