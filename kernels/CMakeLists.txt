lm_library(lm_kernels LINK MPI::MPI_C OpenMP::OpenMP_C lm_openblas m FOLDERS cpu cpu/reference)

# cpu/vector/ is compiled once for each instruction set and element type. The program chooses the instruction set when
# it starts.
function(lm_vector_level level)
  foreach(type f32 bf16 f16)
    set(name ${level}_${type})
    string(TOUPPER LM_${type} dtype)
    add_library(lm_vector_${name} OBJECT cpu/vector/row_kernels.c)
    target_compile_definitions(lm_vector_${name} PRIVATE LM_ROW_KERNELS=lm_row_kernels_${name} LM_ELEMENT=${dtype})
    target_compile_options(lm_vector_${name} PRIVATE -O3 -fno-math-errno -ffp-contract=fast ${ARGN})
    target_sources(lm_kernels PRIVATE $<TARGET_OBJECTS:lm_vector_${name}>)
  endforeach()
endfunction()

lm_vector_level(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  lm_vector_level(avx2 -mavx2 -mfma -mf16c)
  lm_vector_level(avx512 -mavx512f -mavx512dq -mfma -mprefer-vector-width=512)
  # Elsewhere oneDNN's sgemm is a plain loop, and OpenBLAS is the faster.
  if(LMSUITE_USE_ONEDNN AND ONEDNN_INCLUDE_DIR AND ONEDNN_LIBRARY)
    target_compile_definitions(lm_kernels PUBLIC LM_HAVE_ONEDNN)
    target_include_directories(lm_kernels SYSTEM PUBLIC ${ONEDNN_INCLUDE_DIR})
    target_link_libraries(lm_kernels PUBLIC ${ONEDNN_LIBRARY})
  endif()
endif()
