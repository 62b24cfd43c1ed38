option(QK_CUDA_ON_HOST "Also run the CUDA kernels' source on the host" OFF)

find_package(Threads REQUIRED)
add_executable(compare_backends compare_backends.cpp cases.cpp format_cases.cpp)
target_link_libraries(compare_backends PRIVATE qk_cpu Threads::Threads)

if(QK_CUDA_ON_HOST)
  file(GLOB cuda_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/csrc/cuda/*.cu)
  set_source_files_properties(${cuda_sources} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS -Wno-unknown-pragmas)
  target_sources(compare_backends PRIVATE ${cuda_sources} cuda_shim/block.cpp)
  target_include_directories(compare_backends PRIVATE cuda_shim)
  target_compile_definitions(compare_backends PRIVATE QK_CUDA_ON_HOST)
endif()
