cmake_minimum_required(VERSION 3.20)
project(posttrain LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(FATAL_ERROR
    "posttrain builds its kernels from C++, and found no compiler. Install GCC 11 or later, or Clang 14 or later "
    "(Debian and Ubuntu: apt install g++; macOS: xcode-select --install), then try again.")
endif()
enable_language(CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

option(POSTTRAIN_CHECK "Build the program that compares instruction sets, instead of the Python module" OFF)
option(POSTTRAIN_EMULATE_AVX512 "Build the AVX-512 kernels on SIMDe, to check them on a processor without it" OFF)

# A library of its own, since nanobind optimises its module for size.
add_library(kernels STATIC runtime.cpp dispatch.cpp)

function(add_instruction_set name header)
  add_library(${name} OBJECT kernels.cpp)
  target_compile_definitions(${name} PRIVATE POSTTRAIN_ISA=${name} POSTTRAIN_HEADER=${header})
  # With contraction on, the compiler would choose where to fuse a multiply and an add, and bits would differ.
  target_compile_options(${name} PRIVATE -ffp-contract=off -fno-math-errno -fno-strict-aliasing -Wall -Wno-psabi ${ARGN})
  target_sources(kernels PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

add_instruction_set(portable portable.h)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2_flags -mavx2 -mfma -mf16c)
  add_instruction_set(avx2 avx2.h ${avx2_flags})
  if(POSTTRAIN_EMULATE_AVX512)
    add_compile_definitions(POSTTRAIN_EMULATE_AVX512)
    add_instruction_set(avx512 avx512.h ${avx2_flags})
  else()
    add_instruction_set(avxvnni avx2.h ${avx2_flags} -mavxvnni)
    add_instruction_set(avx512 avx512.h ${avx2_flags} -mavx512f -mavx512bw -mavx512vnni
      -Wno-uninitialized -Wno-maybe-uninitialized)  # GCC 12 raises these in its own header
  endif()
  target_compile_definitions(avx512 PRIVATE POSTTRAIN_AMX)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_instruction_set(neon neon.h -march=armv8.2-a+dotprod)
  if(CMAKE_SYSTEM_NAME STREQUAL Linux)
    add_instruction_set(i8mm i8mm.h -march=armv8.2-a+dotprod+i8mm)
  endif()
endif()

if(POSTTRAIN_CHECK)
  add_executable(check check/check.cpp)
  target_compile_options(check PRIVATE -ffp-contract=off)
  target_link_libraries(check PRIVATE kernels)
else()
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_native NOMINSIZE NOSTRIP bindings.cpp)
  target_link_libraries(_native PRIVATE kernels)
  install(TARGETS _native LIBRARY DESTINATION posttrain/kernels)
endif()
