# `cpack` in the build folder makes a .tar.gz, and where Debian's tools are installed a .deb. See docs/install.md.

set(CPACK_PACKAGE_CONTACT "The lmsuite project" CACHE STRING "The .deb's Maintainer field")
set(CPACK_PACKAGE_VENDOR "The lmsuite project")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "pre-train LLaMA-style language models on CPUs or NVIDIA GPUs")
set(CPACK_PACKAGE_FILE_NAME lmsuite-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_PRE_BUILD_SCRIPTS ${PROJECT_SOURCE_DIR}/cmake/OpenFolders.cmake)
set(CPACK_VERBATIM_VARIABLES ON)
set(CPACK_STRIP_FILES ON)
set(CPACK_GENERATOR TGZ)
find_program(DPKG_SHLIBDEPS dpkg-shlibdeps)
if(DPKG_SHLIBDEPS)
  list(APPEND CPACK_GENERATOR DEB)
endif()

set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_DESCRIPTION "Programs that tokenize and shard text, train with full-rank and
memory-efficient methods, alone or on MPI ranks, evaluate and compare the
runs, and export Hugging Face models. With published recipes, and job scripts
for SLURM.")
set(CPACK_DEBIAN_PACKAGE_SUGGESTS "bash-completion, curl, python3, slurm-client")

# For DebianDepends.cmake. Only variables that start with CPACK_ reach it.
set(CPACK_PROJECT_CONFIG_FILE ${PROJECT_SOURCE_DIR}/cmake/DebianDepends.cmake)
list(TRANSFORM LMSUITE_PROGRAMS PREPEND ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/ OUTPUT_VARIABLE CPACK_LMSUITE_PROGRAMS)
set(CPACK_LMSUITE_SCRATCH ${PROJECT_BINARY_DIR}/CMakeFiles/shlibdeps)
set(CPACK_LMSUITE_OPENBLAS ${OPENBLAS_LINK_LIBRARIES})
set(CPACK_LMSUITE_MPIEXEC ${MPIEXEC_EXECUTABLE})
if(TARGET lm_arrow AND NOT LMSUITE_ARROW_WHEEL)
  set(CPACK_LMSUITE_ARROW ${LMSUITE_ARROW_LIBRARIES})
endif()

include(CPack)
file(REMOVE ${PROJECT_BINARY_DIR}/CPackSourceConfig.cmake) # it would pack every build folder; git archive does not
