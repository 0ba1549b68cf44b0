# The emulator runs the CUDA back end on the CPU, for tests only, and is never installed. It compiles kernels/cuda/ with
# g++ under AddressSanitizer and UndefinedBehaviorSanitizer, against NVIDIA's headers, and links it with stand-ins for
# NVIDIA's libraries. A call that has no stand-in fails at the link. Where NVIDIA's documentation leaves a choice, the
# emulator takes the least convenient one. The opening comment of each source says what it checks, and what the back end
# assumes of a real GPU. An assumption is called unconfirmed if it was found in no header, manual or source of NVIDIA's.
#
#   device_code.h   supplies what nvcc would, and is included before every .cu file
#   kernel/         has fibers, barriers, warp operations, the twins of the PTX, and the checks on each access
#   machine/        has memory, streams and their order, settings, reports and the trace
#   libraries/      has the stand-ins
#   cases/          has small programs that show each check at work
#   faults/         has the faults that are planted in the back end to show that the tests find them

lm_python_tests(emulator cuda_emulated)

include(CheckLanguage)
if(LMSUITE_CUDA_FOUND)
  check_language(CXX)
  if(CMAKE_CXX_COMPILER)
    enable_language(CXX)
  endif()
endif()
if(LMSUITE_CUDA_FOUND AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=libasan.so OUTPUT_VARIABLE asan
                  OUTPUT_STRIP_TRAILING_WHITESPACE)
endif()

# tests/support/emulated.py reads this, and skips without it.
set(runtime_list ${CMAKE_CURRENT_BINARY_DIR}/preload.txt)
if(NOT IS_ABSOLUTE "${asan}")
  message(STATUS "The CUDA emulator needs the CUDA toolkit, and g++ with its sanitizers: its tests are skipped")
  file(REMOVE ${runtime_list})
  return()
endif()
file(WRITE ${runtime_list} "${asan}:${CMAKE_CURRENT_BINARY_DIR}/libstart-sanitizer.so")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_FLAGS_RELEASE "")
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
get_directory_property(options COMPILE_OPTIONS)
list(FILTER options EXCLUDE REGEX "prototypes|sanitize")
set_directory_properties(PROPERTIES COMPILE_OPTIONS "${options};-O2;-g1")
include_directories(SYSTEM ${LMSUITE_CUDA_INCLUDE_DIRS})

# The emulator checks ranges itself and runs without instrumentation, for speed.
file(GLOB sources CONFIGURE_DEPENDS machine/*.cpp kernel/*.cpp libraries/*.cpp)
add_library(lm_emulator STATIC ${sources})
set_target_properties(lm_emulator PROPERTIES CXX_VISIBILITY_PRESET hidden)
target_compile_options(lm_emulator PRIVATE -fno-sanitize=all -ftree-vectorize -fcf-protection=none)
target_link_libraries(lm_emulator PUBLIC lm_openblas Threads::Threads ${CMAKE_DL_LIBS} rt)

# What links it is sanitized, with a call for each access, and kernel/accesses.cpp sees those calls first.
set(sanitize -fsanitize=address,undefined -fno-sanitize-recover=all)
target_link_options(lm_emulator INTERFACE ${sanitize})
foreach(size 1 2 4 8 16 N)
  target_link_options(lm_emulator INTERFACE -Wl,--wrap=__asan_load${size},--wrap=__asan_store${size})
endforeach()

function(lm_compile_for_emulator target)
  file(GLOB host_sources CONFIGURE_DEPENDS ${ARGN})
  set(device_sources ${host_sources})
  list(FILTER device_sources INCLUDE REGEX "\\.cu$")
  set_source_files_properties(${device_sources} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS
                              "-xc++;-include;${CMAKE_CURRENT_SOURCE_DIR}/device_code.h;-Wno-unknown-pragmas;-Wno-shadow")
  target_sources(${target} PRIVATE ${host_sources})
  target_compile_options(${target} PRIVATE ${sanitize} -fno-sanitize=vptr -fno-sanitize-address-use-after-scope
                         --param=asan-instrumentation-with-call-threshold=0 --param=asan-use-after-return=0
                         -fno-strict-aliasing -Wno-maybe-uninitialized)
  target_link_libraries(${target} PRIVATE lm_emulator)
endfunction()

add_library(start-sanitizer MODULE start_sanitizer.c)
target_link_options(start-sanitizer PRIVATE LINKER:-z,initfirst)

function(lm_emulated_module target)
  add_library(${target} MODULE)
  add_dependencies(${target} start-sanitizer)
  lm_compile_for_emulator(${target} ${ARGN})
  set_target_properties(${target} PROPERTIES PREFIX "")
  target_link_options(${target} PRIVATE -Wl,--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map
                      -Wl,-z,nodelete,--no-undefined)
endfunction()

set(back_end ${PROJECT_SOURCE_DIR}/kernels/cuda)
lm_emulated_module(emulated-cuda ${back_end}/*.c ${back_end}/*.cu)

# The same objects with the planted faults of faults/, whose module.cu exports a wrapper in place of the back end's own.
lm_emulated_module(faulty-emulated-cuda faults/*.cu ${back_end}/module.c)
add_dependencies(faulty-emulated-cuda emulated-cuda)
target_sources(faulty-emulated-cuda PRIVATE "$<FILTER:$<TARGET_OBJECTS:emulated-cuda>,EXCLUDE,/module[.]c[.]o$>")
target_compile_definitions(faulty-emulated-cuda PRIVATE $<$<COMPILE_LANGUAGE:C>:lm_cuda_exports=lm_real_cuda_exports>)
target_compile_options(faulty-emulated-cuda PRIVATE -O1)
foreach(call cudaStreamWaitEvent cudaEventSynchronize cudaStreamSynchronize cudaStreamDestroy)
  target_link_options(faulty-emulated-cuda PRIVATE -Wl,--wrap=${call})
endforeach()

add_executable(emulator-cases)
lm_compile_for_emulator(emulator-cases cases/*.cu)
target_compile_options(emulator-cases PRIVATE -O1)
add_dependencies(emulator-cases start-sanitizer)
