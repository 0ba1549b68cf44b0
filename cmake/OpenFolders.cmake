# Run by cpack on the staged files. CMake sets each file's mode, but the folders have the packager's umask.

execute_process(COMMAND find "${CPACK_TEMPORARY_DIRECTORY}" -type d -exec chmod 00755 {} + RESULT_VARIABLE status)
if(NOT status STREQUAL "0")
  message(FATAL_ERROR "Cannot set the mode of the folders in ${CPACK_TEMPORARY_DIRECTORY}")
endif()
