# cmake -DPROGRAM=FILE -DFOLDER=DIR -P ManPages.cmake: writes the man pages of a program and of its subcommands.

function(ask result)
  execute_process(COMMAND ${PROGRAM} ${ARGN} OUTPUT_VARIABLE answer RESULT_VARIABLE status)
  if(NOT status STREQUAL 0)
    string(JOIN " " words ${PROGRAM} ${ARGN})
    message(FATAL_ERROR "${words} failed: ${status}")
  endif()
  set(${result} "${answer}" PARENT_SCOPE)
endfunction()

set(ENV{ASAN_OPTIONS} detect_leaks=0) # the leak checker needs ptrace, which a build's sandbox may forbid
get_filename_component(name ${PROGRAM} NAME)
file(GLOB old_pages ${FOLDER}/${name}-*.1)
file(REMOVE ${FOLDER}/${name}.1 ${old_pages})

ask(table --help=table)
string(REGEX REPLACE "--.*" "" subcommands "${table}") # they stand before the options
string(REGEX MATCHALL "[^\n]+" subcommands "${subcommands}")
foreach(word ${subcommands})
  ask(page ${word} --help=man)
  file(WRITE ${FOLDER}/${name}-${word}.1 "${page}")
endforeach()

# Last, since this is the file that the build knows of.
ask(page --help=man)
file(WRITE ${FOLDER}/${name}.1 "${page}")
