# A libFuzzer program for each fuzz_*.c, which scripts/fuzz.sh builds and runs. Other builds only compile them.

file(GLOB targets CONFIGURE_DEPENDS fuzz_*.c)
if(NOT LMSUITE_FUZZ)
  add_library(fuzz_targets OBJECT fuzzing.c ${targets})
  target_link_libraries(fuzz_targets PRIVATE lm_tokenize)
  return()
endif()

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
add_library(fuzzing STATIC fuzzing.c)
target_link_libraries(fuzzing PUBLIC lm_tokenize)
target_compile_options(fuzzing PRIVATE -fno-sanitize=fuzzer-no-link) # the checks' own branches are no progress
add_custom_target(fuzz_targets)
foreach(source ${targets})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE fuzzing)
  target_link_options(${name} PRIVATE -fsanitize=fuzzer)
  add_dependencies(fuzz_targets ${name})
endforeach()
