cmake_minimum_required(VERSION 3.19)
project(mpiad LANGUAGES CXX)

option(MPIAD_WERROR "Treat compiler warnings as errors" OFF)
option(MPIAD_SANITIZE "Build with the address and undefined-behaviour sanitizers" OFF)

include(CheckIPOSupported)
find_package(Python REQUIRED COMPONENTS Interpreter)
find_package(Threads REQUIRED)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])"
  OUTPUT_VARIABLE JAXLIB_DIR
  OUTPUT_STRIP_TRAILING_WHITESPACE
  COMMAND_ERROR_IS_FATAL ANY)

# The enums and structures that C++ shares with Python are written from Python's own lists.
set(ABI_HEADER "${CMAKE_CURRENT_BINARY_DIR}/abi.h")
add_custom_command(
  OUTPUT "${ABI_HEADER}"
  COMMAND "${Python_EXECUTABLE}" -B "${CMAKE_CURRENT_SOURCE_DIR}/native/write_abi.py" "${ABI_HEADER}"
  DEPENDS native/write_abi.py mpiad/abi.py mpiad/mpi_table.py
  VERBATIM)

add_library(mpiad_native MODULE
  "${ABI_HEADER}"
  native/array_plan.cc
  native/array_steps.cc
  native/binding.cc
  native/cuda_memory.cc
  native/departures.cc
  native/entry_points.cc
  native/exports.cc
  native/fused.cc
  native/interrupts.cc
  native/polling.cc
  native/requests.cc
  native/runtime.cc
  native/scalars.cc
  native/scatter.cc
  native/staging.cc
  native/tape.cc)
target_include_directories(mpiad_native PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
target_include_directories(mpiad_native SYSTEM PRIVATE "${JAXLIB_DIR}/include")
target_link_libraries(mpiad_native PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
target_compile_options(mpiad_native PRIVATE -Wall -Wextra -Wshadow -Wconversion $<$<BOOL:${MPIAD_WERROR}>:-Werror>)
# These let their loops be vectorised, and keep each operation's rounding.
set_source_files_properties(native/array_steps.cc native/fused.cc PROPERTIES
  COMPILE_OPTIONS "-fopenmp-simd;-fno-math-errno;-fno-trapping-math;-ffp-contract=off")
if(MPIAD_SANITIZE)
  target_compile_options(mpiad_native PRIVATE -fsanitize=address,undefined -fno-sanitize-recover=all -g1)
  target_compile_definitions(mpiad_native PRIVATE _GLIBCXX_ASSERTIONS)
  target_link_options(mpiad_native PRIVATE -fsanitize=address,undefined)
endif()
check_ipo_supported(RESULT CAN_INLINE_ACROSS_FILES)
set_target_properties(mpiad_native PROPERTIES
  CXX_STANDARD 17
  CXX_STANDARD_REQUIRED ON
  CXX_VISIBILITY_PRESET hidden
  INTERPROCEDURAL_OPTIMIZATION_RELEASE ${CAN_INLINE_ACROSS_FILES}
  PREFIX "lib"
  SUFFIX ".so")

install(TARGETS mpiad_native LIBRARY DESTINATION mpiad/runtime)
