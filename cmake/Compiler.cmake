# Language, warnings and output folders, for every target.

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
# Assertions guard our own invariants outside the inner loops, so they stay on.
set(CMAKE_C_FLAGS_RELEASE "-O2 -g1")

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON) # a module's or a conda environment's libraries are not on the loader's path

include_directories(${PROJECT_SOURCE_DIR})
add_compile_definitions(_GNU_SOURCE _FILE_OFFSET_BITS=64)
add_compile_options(-Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wvla -Wformat=2
                    -Wno-format-nonliteral -Wno-missing-field-initializers -Wfloat-conversion)
add_link_options(-Wl,--as-needed)

if(LMSUITE_WERROR)
  add_compile_options(-Werror)
endif()
if(LMSUITE_FUZZ)
  add_compile_options(-O1 -fsanitize=fuzzer-no-link)
  add_link_options(-fsanitize=fuzzer-no-link)
endif()
if(LMSUITE_SANITIZE OR LMSUITE_FUZZ)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer -g1)
  add_link_options(-fsanitize=address,undefined)
endif()

include(TestBigEndian)
test_big_endian(LMSUITE_BIG_ENDIAN)
if(LMSUITE_BIG_ENDIAN)
  message(FATAL_ERROR "Token files and tensors are read in place as little-endian; this machine is big-endian")
endif()

# lm_library(NAME [LINK target...] [FOLDERS folder...]): a static library of the .c files there and here, less main.c.
function(lm_library name)
  cmake_parse_arguments(ARG "" "" "LINK;FOLDERS" ${ARGN})
  set(sources)
  foreach(folder . ${ARG_FOLDERS})
    file(GLOB found CONFIGURE_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/${folder}/*.c)
    list(APPEND sources ${found})
  endforeach()
  list(FILTER sources EXCLUDE REGEX "/main\\.c$")
  add_library(${name} STATIC ${sources})
  target_link_libraries(${name} PUBLIC ${ARG_LINK})
endfunction()

# lm_stage(NAME ...): the program lm-NAME, a main.c over the library lm_NAME.
function(lm_stage name)
  lm_library(lm_${name} ${ARGN})
  add_executable(lm-${name} main.c)
  target_link_libraries(lm-${name} PRIVATE lm_${name})
  set_property(GLOBAL APPEND PROPERTY LMSUITE_PROGRAMS lm-${name})
  install(TARGETS lm-${name} DESTINATION bin)
endfunction()
