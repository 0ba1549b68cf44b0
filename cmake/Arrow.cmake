# Looks for Apache Arrow's C++ library: through pkg-config, which finds the system's, a module's or conda's, and then in
# a pyarrow wheel. It makes the target lm_arrow. For a wheel, LMSUITE_ARROW_WHEEL names the folder of its libraries.

if(NOT LMSUITE_ARROW OR LMSUITE_FUZZ)
  return()
endif()
set(oldest_arrow 21) # scripts/arrow-library.sh has this number too
set(without_arrow "so Parquet and Arrow files cannot be read")

# Sets LMSUITE_ARROW_WHEEL, LMSUITE_ARROW_LIBRARIES and arrow_headers, if the folder is that of a recent wheel.
function(try_wheel folder)
  string(REGEX REPLACE "([][*?])" "[\\1]" pattern "${folder}")
  file(GLOB libraries "${pattern}/libparquet.so.*00" "${pattern}/libarrow.so.*00")
  if(NOT LMSUITE_ARROW_LIBRARIES AND EXISTS "${folder}/include/parquet" AND libraries MATCHES "[.]so[.]([0-9]+)00;"
     AND CMAKE_MATCH_1 GREATER_EQUAL oldest_arrow)
    set(LMSUITE_ARROW_WHEEL "${folder}" PARENT_SCOPE)
    set(LMSUITE_ARROW_LIBRARIES "${libraries}" PARENT_SCOPE)
    set(arrow_headers "${folder}/include" PARENT_SCOPE)
  endif()
endfunction()

try_wheel("${LMSUITE_PYARROW}")
if(LMSUITE_PYARROW AND NOT LMSUITE_ARROW_LIBRARIES)
  message(FATAL_ERROR "LMSUITE_PYARROW=${LMSUITE_PYARROW} is not the folder pyarrow/ of a wheel, ${oldest_arrow} or later")
endif()
if(NOT LMSUITE_ARROW_LIBRARIES)
  pkg_check_modules(PARQUET QUIET parquet>=${oldest_arrow})
  set(LMSUITE_ARROW_LIBRARIES ${PARQUET_LINK_LIBRARIES})
  set(arrow_headers ${PARQUET_INCLUDE_DIRS})
endif()
try_wheel(${PROJECT_SOURCE_DIR}/.arrow/pyarrow)
foreach(python ${LMSUITE_PYTHON} $ENV{LMSUITE_PYTHON} python3)
  if(NOT LMSUITE_ARROW_LIBRARIES)
    execute_process(COMMAND ${python} -c "import importlib.util as u; print(*u.find_spec('pyarrow').submodule_search_locations)"
                    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
    try_wheel("${folder}")
  endif()
endforeach()
if(NOT LMSUITE_ARROW_LIBRARIES)
  message(NOTICE "Apache Arrow ${oldest_arrow} or later was not found, ${without_arrow}; run scripts/setup.sh, or see docs/install.md")
  return()
endif()

include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
else()
  unset(CMAKE_CXX_COMPILER CACHE) # so that the next run looks again
endif()
if(NOT cxx_std_20 IN_LIST CMAKE_CXX_COMPILE_FEATURES
   OR (CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 12))
  message(NOTICE "Apache Arrow needs a C++20 compiler, such as g++ 12, ${without_arrow}; set CXX, and use a new build folder")
  return()
endif()

add_library(lm_arrow INTERFACE)
target_include_directories(lm_arrow SYSTEM INTERFACE ${arrow_headers})
target_link_libraries(lm_arrow INTERFACE ${LMSUITE_ARROW_LIBRARIES})
target_compile_features(lm_arrow INTERFACE cxx_std_20)
