# Labels: unit (C, cmocka), pipeline (the programs as users run them), reference (against PyTorch and Hugging Face),
# manual (the manual's commands), cuda_emulated (the CUDA back end on the CPU), slurm (the job scripts), package
# (installed copies), heavy (only with ctest -C full, which scripts/test.sh --full passes), quick (see the end of this file).
# A test that exits 77 is shown as skipped.

set(LMSUITE_PYTHON "" CACHE FILEPATH "Python with the reference packages; scripts/test.sh makes one")
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

# hwloc's plug-ins, which MPI loads, leak. Up to gcc 13, the leak checker now and then misreads the thread-local storage
# of a library that was loaded late, and crashes.
# Tests run side by side, so an idle thread must not spin. Other packages' pytest plug-ins only slow each start.
set(test_environment HWLOC_PLUGINS_PATH=/nonexistent LSAN_OPTIONS=intercept_tls_get_addr=0 OMP_WAIT_POLICY=passive
    PYTEST_DISABLE_PLUGIN_AUTOLOAD=1)

# These start first, so that none is left to run alone at the end.
set(long_tests emulator/test_launch_bounds emulator/test_operations gpu/test_golden gpu/test_methods
    gpu_check/test_archive pipeline/test_methods
    gpu/test_sharding pipeline/test_sharding reference/test_training slurm/test_pretrain)

# lm_python_tests(FOLDER LABEL [ENVIRONMENT NAME=VALUE...] [EXCEPT name...]): a test for each test_*.py in tests/FOLDER.
function(lm_python_tests folder label)
  cmake_parse_arguments(ARG "" "" "ENVIRONMENT;EXCEPT" ${ARGN})
  set(environment LMSUITE_BUILD=${PROJECT_BINARY_DIR} LMSUITE_MPIEXEC=${MPIEXEC_EXECUTABLE} ${ARG_ENVIRONMENT}
      ${test_environment})
  if(label STREQUAL heavy)
    set(only CONFIGURATIONS full)
  endif()
  file(GLOB scripts CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/tests/${folder}/test_*.py)
  foreach(script ${scripts})
    get_filename_component(name ${script} NAME_WE)
    if(name IN_LIST ARG_EXCEPT)
      continue()
    elseif(LMSUITE_PYTHON)
      add_test(NAME ${folder}/${name} COMMAND ${LMSUITE_PYTHON} -m pytest -q -ra -p no:cacheprovider ${script}
               ${only} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}/tests)
    else()
      add_test(NAME ${folder}/${name} COMMAND sh -c "echo 'needs Python: run scripts/test.sh'; exit 77" ${only})
    endif()
    set_tests_properties(${folder}/${name} PROPERTIES LABELS ${label} SKIP_RETURN_CODE 77 TIMEOUT 1500
                         ENVIRONMENT "${environment}")
    if("${folder}/${name}" IN_LIST long_tests)
      set_tests_properties(${folder}/${name} PROPERTIES COST 1000)
    endif()
  endforeach()
endfunction()

add_subdirectory(support)
add_subdirectory(emulator)
add_subdirectory(gpu)
add_subdirectory(fuzz)

file(GLOB unit_tests CONFIGURE_DEPENDS unit/test_*.c)
foreach(source ${unit_tests})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE lm_test_support)
  if(NOT name STREQUAL test_gradients) # scripts/check-gradients.sh rebuilds that one after each change to the model.
    target_link_libraries(${name} PRIVATE lm_tokenize lm_shard lm_train)
  endif()
  add_test(NAME unit/${name} COMMAND ${name})
  set_tests_properties(unit/${name} PROPERTIES LABELS unit TIMEOUT 600 ENVIRONMENT "${test_environment}")
endforeach()

target_sources(test_mfu PRIVATE ${PROJECT_SOURCE_DIR}/kernels/cuda/peak_flops.c) # needs no toolkit

add_executable(test_large_tensors heavy/test_large_tensors.c)
target_link_libraries(test_large_tensors PRIVATE lm_test_support lm_train)
add_test(NAME heavy/test_large_tensors COMMAND test_large_tensors CONFIGURATIONS full)
add_test(NAME heavy/test_large_transfers COMMAND ${MPIEXEC_EXECUTABLE} -n 2 $<TARGET_FILE:test_large_tensors>
         CONFIGURATIONS full)
set_tests_properties(heavy/test_large_tensors heavy/test_large_transfers PROPERTIES LABELS heavy TIMEOUT 900
                     SKIP_RETURN_CODE 77 ENVIRONMENT "${test_environment}")

# Programs that the Python tests and the benchmark call.
file(GLOB tools CONFIGURE_DEPENDS tools/*.c)
foreach(source ${tools})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE lm_train lm_text)
endforeach()
target_link_libraries(inflation_speed PRIVATE lm_documents)
target_compile_definitions(inflation_speed PRIVATE $<TARGET_PROPERTY:lm_documents,COMPILE_DEFINITIONS>)

foreach(name rank_faults file_faults)
  add_library(${name} MODULE preload/${name}.c)
  target_compile_options(${name} PRIVATE -fno-sanitize=all) # it runs before the sanitizers have started
  target_link_options(${name} PRIVATE -fno-sanitize=all)
  target_link_libraries(${name} PRIVATE ${CMAKE_DL_LIBS})
endforeach()
target_link_libraries(rank_faults PRIVATE MPI::MPI_C)
target_link_libraries(file_faults PRIVATE rt)

find_path(NVTX_INCLUDE_DIR nvtx3/nvToolsExt.h PATHS ${LMSUITE_CUDA_INCLUDE_DIRS} NO_DEFAULT_PATH)
if(NVTX_INCLUDE_DIR)
  add_library(nvtx_ranges MODULE preload/nvtx_ranges.c)
  target_include_directories(nvtx_ranges SYSTEM PRIVATE ${NVTX_INCLUDE_DIR})
endif()

# lm_program_with(NAME MAIN LIBRARY REGISTRY SOURCE...): a program with one more row at the end of REGISTRY for each
# source. A row is named as its file is. All paths start at the top of the checkout.
function(lm_program_with name main library registry)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/${registry})
  file(READ ${PROJECT_SOURCE_DIR}/${registry} text)
  set(rows "BUILT_IN(ROW)")
  set(sources ${PROJECT_SOURCE_DIR}/${main} ${CMAKE_CURRENT_BINARY_DIR}/registries/${name}.c)
  foreach(source ${ARGN})
    get_filename_component(row ${source} NAME_WE)
    if(NOT text MATCHES "ROW\\(${row}\\)") # A user who follows the manual has registered the example already.
      string(APPEND rows " ROW(${row})")
    endif()
    list(APPEND sources ${PROJECT_SOURCE_DIR}/${source})
  endforeach()
  string(REPLACE "#define REGISTRY(ROW)" "#define REGISTRY(ROW) ${rows}\n#define BUILT_IN(ROW)" text "${text}")
  file(GENERATE OUTPUT registries/${name}.c CONTENT "${text}")
  add_executable(${name} ${sources})
  target_link_libraries(${name} PRIVATE ${library})
endfunction()

lm_program_with(train_with_example train/main.c lm_train train/optimizers/registry.c examples/optimizers/rmsprop.c
                tests/methods/released_lion.c tests/methods/shampoo.c tests/methods/wrong_shape.c)
lm_program_with(train_with_wrong_text train/main.c lm_train train/optimizers/registry.c tests/methods/wrong_text.c)
set(added_form common/model/linear/registry.c examples/linear/row_scaled.c tests/methods/vera.c)
lm_program_with(train_with_form train/main.c lm_train ${added_form})
lm_program_with(eval_with_form evaluate/main.c lm_eval ${added_form})
lm_program_with(convert_with_form convert/main.c lm_convert ${added_form})
lm_program_with(gradients_with_form tests/unit/test_gradients.c lm_test_support ${added_form})

lm_python_tests(pipeline pipeline)
lm_python_tests(reference reference)
lm_python_tests(manual manual)
add_library(slow_updates MODULE preload/slow_updates.c)
target_link_libraries(slow_updates PRIVATE ${CMAKE_DL_LIBS})
lm_python_tests(slurm slurm ENVIRONMENT LMSUITE_CMAKE=${CMAKE_COMMAND})
lm_python_tests(package package ENVIRONMENT LMSUITE_CMAKE=${CMAKE_COMMAND})
lm_python_tests(heavy heavy)
set_tests_properties(heavy/test_large_checkpoint PROPERTIES RUN_SERIAL ON) # it needs most of a machine's memory
set_tests_properties(heavy/test_quality PROPERTIES TIMEOUT 7200)
# scripts/gpu-check.sh runs the same files of gpu/ on a real device.
lm_python_tests(gpu cuda_emulated ENVIRONMENT LMSUITE_EMULATED=1 EXCEPT test_sanitizers)
lm_python_tests(gpu_check cuda_emulated)

# scripts/test.sh --quick builds the target quick-tests, and runs ctest -C quick -L quick. That takes these C tests, and
# the Python cases that have the mark `quick`. The default run has all of them too, each under its own file's name.
add_custom_target(quick-tests)
add_dependencies(quick-tests lm-tokenize lm-shard lm-train lm-eval lm-convert dump_step)
foreach(name gradients operations qk_norm cpu_attention dropout formula batching bases linalg schedule)
  set_property(TEST unit/test_${name} APPEND PROPERTY LABELS quick)
  add_dependencies(quick-tests test_${name})
endforeach()

# lm_quick_tests(NAME FILE...): one Python process takes all the files, since PyTorch needs seconds to load.
function(lm_quick_tests name)
  add_test(NAME quick/${name} COMMAND ${LMSUITE_PYTHON} -m pytest -q -ra -p no:cacheprovider -m quick ${ARGN}
           CONFIGURATIONS quick WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}/tests)
  set(environment LMSUITE_BUILD=${PROJECT_BINARY_DIR} LMSUITE_MPIEXEC=${MPIEXEC_EXECUTABLE} ${test_environment})
  set_tests_properties(quick/${name} PROPERTIES LABELS quick SKIP_RETURN_CODE 77 TIMEOUT 1500 COST 1000
                       ENVIRONMENT "${environment}")
endfunction()

if(LMSUITE_PYTHON)
  lm_quick_tests(optimizers_against_pytorch reference/test_methods.py reference/test_schedule_free_weights.py)
  lm_quick_tests(models_against_pytorch reference/test_families.py reference/test_layers.py reference/test_cola.py)
  lm_quick_tests(resuming pipeline/test_methods.py pipeline/test_family_training.py)
  lm_quick_tests(sharding pipeline/test_sharding.py)
endif()
