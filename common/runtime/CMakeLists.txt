lm_library(lm_runtime LINK lm_base lm_kernels Threads::Threads ${CMAKE_DL_LIBS})
