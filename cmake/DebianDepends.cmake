# Read by cpack: the .deb's Depends and Recommends.
#
# CPack's own search would take in the CUDA module, whose libraries a login node need not have. It would also pass over
# a library that no package holds, and so make a .deb whose programs do not start.

if(NOT CPACK_GENERATOR STREQUAL "DEB")
  return()
endif()

# The package that holds a file, or nothing.
function(find_owner result path)
  get_filename_component(path "${path}" REALPATH)
  execute_process(COMMAND dpkg-query --search "${path}" OUTPUT_VARIABLE line ERROR_QUIET)
  string(REGEX MATCH "^[^:]+" package "${line}")
  set(${result} "${package}" PARENT_SCOPE)
endfunction()

foreach(program IN LISTS CPACK_LMSUITE_PROGRAMS)
  if(NOT EXISTS "${program}")
    message(FATAL_ERROR "${program} is missing: build first, with cmake --build")
  endif()
endforeach()

file(WRITE "${CPACK_LMSUITE_SCRATCH}/debian/control" "") # dpkg-shlibdeps insists on one
execute_process(COMMAND dpkg-shlibdeps -O ${CPACK_LMSUITE_PROGRAMS} WORKING_DIRECTORY "${CPACK_LMSUITE_SCRATCH}"
                OUTPUT_VARIABLE found ERROR_VARIABLE complaint RESULT_VARIABLE status)
if(NOT status STREQUAL "0" OR NOT found MATCHES "shlibs:Depends=([^\n]+)")
  message(FATAL_ERROR "A .deb needs dpkg-dev, and a build against the distribution's libraries alone. "
                      "For any other build, use cpack -G TGZ.\n${status}: ${complaint}")
endif()
set(CPACK_DEBIAN_PACKAGE_DEPENDS "${CMAKE_MATCH_1}")

# libopenblas0 would bring the pthread build, whichever the programs were linked with.
list(GET CPACK_LMSUITE_OPENBLAS 0 openblas)
find_owner(openblas_package "${openblas}")
if(openblas_package)
  string(APPEND CPACK_DEBIAN_PACKAGE_DEPENDS ", ${openblas_package}")
endif()

# One rank needs no launcher.
find_owner(CPACK_DEBIAN_PACKAGE_RECOMMENDS "${CPACK_LMSUITE_MPIEXEC}")

# Only Parquet and Arrow files need these. A wheel's libraries are in the package itself.
foreach(library IN LISTS CPACK_LMSUITE_ARROW)
  find_owner(arrow_package "${library}")
  list(APPEND CPACK_DEBIAN_PACKAGE_RECOMMENDS ${arrow_package})
endforeach()
list(JOIN CPACK_DEBIAN_PACKAGE_RECOMMENDS ", " CPACK_DEBIAN_PACKAGE_RECOMMENDS)
