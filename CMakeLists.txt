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
if(NOT MSVC)
  target_compile_options(tvm_ep PRIVATE -Wall -Wvla)
elseif(CMAKE_C_COMPILER_ID STREQUAL "MSVC")  # and not clang-cl
  target_compile_options(tvm_ep PRIVATE /experimental:c11atomics)  # Visual Studio 2022 17.5 or later
endif()
if(WIN32)
  set_target_properties(tvm_ep PROPERTIES PREFIX "")
  target_compile_definitions(tvm_ep PRIVATE _CRT_SECURE_NO_WARNINGS)
  target_link_libraries(tvm_ep PRIVATE advapi32)
  if(MINGW AND CMAKE_C_COMPILER_ID STREQUAL "GNU")
    target_link_options(tvm_ep PRIVATE -static)  # or it would need gcc's own libraries
  endif()
else()
  target_link_libraries(tvm_ep PRIVATE m)
  # It installs a signal handler, so it must stay in memory when ORT unloads it.
  target_link_options(tvm_ep PRIVATE LINKER:-z,nodelete)
endif()
install(TARGETS tvm_ep DESTINATION tvm_ep.libs)

# An editable install reads the logs from the checkout.
install(DIRECTORY tuning_logs DESTINATION tvm_ep)
