# A toolchain file for Debian's and Ubuntu's cross compilers, such as g++-aarch64-linux-gnu.
include("${CMAKE_CURRENT_LIST_DIR}/tvm/versions.cmake")
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR ${TVM_MRCNN_MACHINE})
set(CMAKE_C_COMPILER ${TVM_MRCNN_MACHINE}-linux-gnu-gcc)
set(CMAKE_CXX_COMPILER ${TVM_MRCNN_MACHINE}-linux-gnu-g++)
