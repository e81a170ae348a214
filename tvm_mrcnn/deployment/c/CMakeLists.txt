# Builds libtvm_mrcnn.so and the example. In a project of your own: add_subdirectory, then link tvm_mrcnn.
cmake_minimum_required(VERSION 3.16)
project(tvm_mrcnn C CXX)

set(TVM "${CMAKE_CURRENT_SOURCE_DIR}/tvm")
if(NOT EXISTS "${TVM}/versions.cmake")
  message(FATAL_ERROR "TVM's libraries are missing. Build from the folder c that `tvm-mrcnn pack` writes.")
endif()
include("${TVM}/versions.cmake")
if(NOT CMAKE_SYSTEM_PROCESSOR STREQUAL TVM_MRCNN_MACHINE)
  message(FATAL_ERROR "This folder was packed for ${TVM_MRCNN_MACHINE}. Build it there, or in a new build folder with "
                      "-DCMAKE_TOOLCHAIN_FILE=cross.cmake.")
endif()
if(NOT CMAKE_BUILD_TYPE AND CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  set(CMAKE_BUILD_TYPE Release)
endif()
find_package(Threads REQUIRED)

# TVM's libraries and licences are copied beside ours, which finds them there, so the built files can be moved together.
file(GLOB TVM_LIBRARIES "${TVM}/lib/*.so*")
file(COPY ${TVM_LIBRARIES} "${TVM}/licenses" DESTINATION "${CMAKE_CURRENT_BINARY_DIR}/bin")
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}/bin")
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}/bin")
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)

add_library(tvm_mrcnn SHARED src/tvm_mrcnn.cc)
set_target_properties(tvm_mrcnn PROPERTIES CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
target_include_directories(tvm_mrcnn PUBLIC include)
target_include_directories(tvm_mrcnn SYSTEM PRIVATE "${TVM}/include")
target_compile_definitions(tvm_mrcnn PRIVATE TVM_MRCNN_CUDA_MAJOR=${TVM_MRCNN_CUDA_MAJOR}
  TVM_MRCNN_TVM_VERSION="${TVM_MRCNN_TVM_VERSION}" TVM_MRCNN_FFI_VERSION="${TVM_MRCNN_FFI_VERSION}")
target_link_directories(tvm_mrcnn PRIVATE "${CMAKE_LIBRARY_OUTPUT_DIRECTORY}")
# Nothing refers to the runtime's symbols: it registers its functions when it is loaded.
target_link_libraries(tvm_mrcnn PRIVATE -Wl,--no-as-needed tvm_runtime tvm_ffi Threads::Threads ${CMAKE_DL_LIBS})

if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  add_executable(detect example/detect.c)
  target_link_libraries(detect PRIVATE tvm_mrcnn)
endif()
