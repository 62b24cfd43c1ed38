# setup.py builds the Python extension from this file. Configured without QK_TORCH_DIR, it builds only the
# torch-free code and its test program; see the Makefile's sanitize and emulate targets.
cmake_minimum_required(VERSION 3.24)
project(qk LANGUAGES CXX)

set(QK_TORCH_DIR "" CACHE PATH "The installed torch package")
set(QK_TEST_FLAGS "" CACHE STRING "More options for compiling and linking, such as sanitizers")
option(QK_CUDA "Build the CUDA kernels, for CMAKE_CUDA_ARCHITECTURES" OFF)
option(QK_SIMDE "Emulate the AVX-512 intrinsics with SIMDe, for testing" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR MSVC)
  message(FATAL_ERROR "qk needs GCC or Clang for their vector extension, not ${CMAKE_CXX_COMPILER_ID}")
endif()

# Each written operation must round once, so nothing may be contracted into a fused multiply-add.
set(host_flags -ffp-contract=off -fno-math-errno -fno-trapping-math -Wall -Wextra -Wno-psabi
               -Wno-missing-field-initializers ${QK_TEST_FLAGS})
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${host_flags}>")
add_link_options(${QK_TEST_FLAGS})
include_directories(csrc)

if(QK_CUDA)
  enable_language(CUDA)
  set(CMAKE_CUDA_STANDARD 20)
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  set(cuda_flags --fmad=false --prec-div=true --ftz=false --threads=0 -Xcompiler=-ffp-contract=off)
  add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:${cuda_flags}>")
endif()

file(GLOB plan_sources CONFIGURE_DEPENDS csrc/core/*.cpp csrc/plan/*.cpp)
add_library(qk_plan STATIC ${plan_sources})

file(GLOB cpu_sources CONFIGURE_DEPENDS csrc/cpu/*.cpp)
file(GLOB isa_sources CONFIGURE_DEPENDS csrc/cpu/*kernels.cpp)
list(REMOVE_ITEM cpu_sources ${isa_sources})
add_library(qk_cpu STATIC ${cpu_sources})
target_link_libraries(qk_cpu PUBLIC qk_plan)

function(add_isa name)
  add_library(qk_${name} OBJECT ${isa_sources})
  target_compile_definitions(qk_${name} PRIVATE QK_ISA=${name} QK_ISA_HEADER="cpu/isa/${name}.h")
  target_compile_options(qk_${name} PRIVATE ${ARGN})
  target_sources(qk_cpu PRIVATE $<TARGET_OBJECTS:qk_${name}>)
endfunction()

add_isa(scalar)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  add_isa(avx2 -mavx2 -mf16c)
  if(QK_SIMDE)
    target_compile_definitions(qk_cpu PRIVATE QK_EMULATED_INTRINSICS)
    # On top of AVX2, because SIMDe 0.7's portable code rounds ties away from zero.
    add_isa(avx512 -mavx2 -DQK_EMULATED_INTRINSICS -include ${PROJECT_SOURCE_DIR}/tests/native/simde_avx512.h)
  else()
    add_isa(avx512 -mavx512f -mavx512dq -mavx512bw -mavx512vl)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_isa(neon)
endif()

if(NOT QK_TORCH_DIR)
  add_subdirectory(tests/native)
  return()
endif()

# Only the stable C interface is used, as of torch 2.11, so one binary loads in that and every later torch.
find_library(TORCH_CPU torch_cpu PATHS ${QK_TORCH_DIR}/lib NO_DEFAULT_PATH NO_CACHE REQUIRED)
add_library(qk_ops OBJECT csrc/torch/ops.cpp csrc/torch/tensor.cpp)
target_include_directories(qk_ops SYSTEM PUBLIC ${QK_TORCH_DIR}/include)
target_compile_definitions(qk_ops PUBLIC TORCH_TARGET_VERSION=0x020b000000000000)
target_link_libraries(qk_ops PUBLIC qk_plan ${TORCH_CPU})
set(CMAKE_SKIP_RPATH ON)  # `import torch` has loaded its libraries by the time ours are

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
file(GLOB python_sources CONFIGURE_DEPENDS csrc/python/*.cpp)
pybind11_add_module(_C NO_EXTRAS ${python_sources} csrc/torch/schemas.cpp csrc/torch/cpu.cpp)
list(JOIN CMAKE_CUDA_ARCHITECTURES " " architectures)
target_compile_definitions(_C PRIVATE QK_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}"
                                      QK_CUDA_VERSION="${CMAKE_CUDA_COMPILER_VERSION}" QK_WHY_NO_CUDA="${QK_WHY_NO_CUDA}"
                                      QK_CUDA_ARCHITECTURES="${architectures}")
target_link_libraries(_C PRIVATE qk_ops qk_cpu)
install(TARGETS _C LIBRARY DESTINATION .)

if(QK_CUDA)
  find_library(TORCH_CUDA torch_cuda PATHS ${QK_TORCH_DIR}/lib NO_DEFAULT_PATH NO_CACHE REQUIRED)
  file(GLOB cuda_sources CONFIGURE_DEPENDS csrc/cuda/*.cu)
  add_library(qk_cuda MODULE ${cuda_sources} csrc/torch/cuda.cpp)
  target_compile_definitions(qk_cuda PRIVATE USE_CUDA)
  target_include_directories(qk_cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_link_libraries(qk_cuda PRIVATE qk_ops ${TORCH_CUDA})
  install(TARGETS qk_cuda LIBRARY DESTINATION .)
endif()
