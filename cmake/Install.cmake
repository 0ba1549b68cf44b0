# What is installed beside the programs. They, the job scripts and the completion find each other by these relative
# paths, so an install can be moved, and the folders are not GNUInstallDirs' to change.

get_property(LMSUITE_PROGRAMS GLOBAL PROPERTY LMSUITE_PROGRAMS)

install(DIRECTORY configs DESTINATION share/lmsuite FILES_MATCHING PATTERN *.json)
install(FILES README.md CHANGELOG.md LICENSE DESTINATION share/doc/lmsuite)
install(DIRECTORY docs examples DESTINATION share/doc/lmsuite)

install(CODE "set(new_site_file [==[${PROJECT_SOURCE_DIR}/slurm/site.sh]==])")
install(SCRIPT cmake/KeepSiteFile.cmake)
file(GLOB job_scripts CONFIGURE_DEPENDS slurm/*.sh)
foreach(script ${job_scripts})
  file(READ ${script} start LIMIT 2)
  if(start MATCHES "^#!")
    install(PROGRAMS ${script} DESTINATION share/lmsuite/slurm)
  else()
    install(FILES ${script} DESTINATION share/lmsuite/slurm)
  endif()
endforeach()

# bash-completion loads the file that has the program's name.
foreach(program ${LMSUITE_PROGRAMS})
  install(FILES scripts/completion.sh DESTINATION share/bash-completion/completions RENAME ${program})
endforeach()

# The programs print their own man pages. `man` finds them beside any bin/ on PATH, the build folder's too.
set(man_folder ${PROJECT_BINARY_DIR}/share/man)
configure_file(cmake/lmsuite.7.in ${man_folder}/man7/lmsuite.7 @ONLY)
install(DIRECTORY ${man_folder} DESTINATION share)
if(CMAKE_CROSSCOMPILING)
  message(NOTICE "The programs cannot run on this machine, so their man pages are not built")
  return()
endif()
list(TRANSFORM LMSUITE_PROGRAMS REPLACE "(.+)" "${man_folder}/man1/\\1.1" OUTPUT_VARIABLE man_pages)
foreach(program page IN ZIP_LISTS LMSUITE_PROGRAMS man_pages)
  add_custom_command(OUTPUT ${page} DEPENDS ${program} cmake/ManPages.cmake VERBATIM
                     COMMAND ${CMAKE_COMMAND} -DPROGRAM=$<TARGET_FILE:${program}> -DFOLDER=${man_folder}/man1
                             -P ${PROJECT_SOURCE_DIR}/cmake/ManPages.cmake)
endforeach()
add_custom_target(man-pages ALL DEPENDS ${man_pages})
