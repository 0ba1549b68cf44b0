# Looks for nvcc, cuBLAS, cuSOLVER and NCCL. Sets LMSUITE_CUDA_FOUND, LMSUITE_CUDA_INCLUDE_DIRS and NCCL_LIBRARY.

set(LMSUITE_CUDA_FOUND FALSE)
if(NOT LMSUITE_CUDA)
  return()
endif()

include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  message(NOTICE "No working nvcc was found, so only the CPU back end is built; put nvcc on PATH, or set CUDACXX")
  unset(CMAKE_CUDA_COMPILER CACHE) # so that the next run looks again
  return()
endif()

# The default is machine code for Ampere and Hopper, and for Blackwell where nvcc knows it (from CUDA 12.8 on). The PTX
# is Hopper's, because a driver compiles PTX only for a card that is at least as new, and sm_110 is older than sm_120.
# A build folder keeps its first value until cmake gets -UCMAKE_CUDA_ARCHITECTURES.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(architectures 80-real 90)
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known_to_nvcc ERROR_QUIET)
  foreach(blackwell 100 120)
    if(known_to_nvcc MATCHES "sm_${blackwell}(\n|$)")
      list(APPEND architectures ${blackwell}-real)
    endif()
  endforeach()
  set(CMAKE_CUDA_ARCHITECTURES "${architectures}" CACHE STRING "CUDA architectures")
endif()
enable_language(CUDA)
set(CMAKE_CUDA_FLAGS_RELEASE "-O2")
find_package(CUDAToolkit 12.0 QUIET)

set(nccl_hints ENV NCCL_ROOT ENV NCCL_HOME ENV EBROOTNCCL ${CUDAToolkit_INCLUDE_DIRS} ${CUDAToolkit_LIBRARY_DIR}
    ${CUDAToolkit_BIN_DIR}/..)
find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${nccl_hints} PATH_SUFFIXES include)
find_library(NCCL_LIBRARY NAMES nccl libnccl.so.2 HINTS ${nccl_hints} PATH_SUFFIXES lib lib64)

if(NOT CUDAToolkit_FOUND OR NOT TARGET CUDA::cublasLt)
  message(NOTICE "${CMAKE_CUDA_COMPILER} is older than CUDA 12 or lacks cuBLAS, so only the CPU back end is built")
elseif(NOT TARGET CUDA::cusolver OR NOT TARGET CUDA::cusparse)
  message(NOTICE "${CMAKE_CUDA_COMPILER}'s toolkit lacks cuSOLVER or cuSPARSE, so only the CPU back end is built")
elseif(NOT NCCL_INCLUDE_DIR OR NOT NCCL_LIBRARY)
  message(NOTICE "NCCL was not found, so only the CPU back end is built; set NCCL_ROOT to the folder of its include/")
else()
  set(LMSUITE_CUDA_FOUND TRUE)
  set(LMSUITE_CUDA_INCLUDE_DIRS ${CUDAToolkit_INCLUDE_DIRS} ${NCCL_INCLUDE_DIR})
endif()
