cmake_minimum_required(VERSION 3.18)
project(primcache LANGUAGES C CXX)

option(PRIMCACHE_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
option(PRIMCACHE_EMULATE "For tests: portable code stands in for AVX-512, VNNI and bfloat16" OFF)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(OpenMP REQUIRED COMPONENTS CXX)

# onednn-devel-cpu-gomp installs its headers as wheel data, outside site-packages.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "from importlib.metadata import files
print(next(f for f in files('onednn-devel-cpu-gomp') if f.match('oneapi/dnnl/dnnl.h')).locate().resolve().parents[2])"
  OUTPUT_VARIABLE wheel_headers
  OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_path(ONEDNN_INCLUDE_DIR oneapi/dnnl/dnnl.h
  HINTS "${wheel_headers}" "$ENV{CONDA_PREFIX}/include" REQUIRED)

# Where Intel publishes no library, core/library.py looks for the system's.
set(private_library libdnnl-primcache.so)
if(CMAKE_SYSTEM_NAME STREQUAL "Linux" AND CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  set(copy "${CMAKE_CURRENT_BINARY_DIR}/_onednn/${private_library}")
  add_custom_command(
    OUTPUT "${copy}"
    COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_SOURCE_DIR}/onednn/copy_library.py" "${copy}"
    DEPENDS onednn/copy_library.py)
  add_custom_target(private_onednn ALL DEPENDS "${copy}")
  install(DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}/_onednn" DESTINATION primcache)
endif()
set_source_files_properties(onednn/library.cpp PROPERTIES
  COMPILE_DEFINITIONS "PC_PRIVATE_LIBRARY=\"${private_library}\"")

file(GLOB api CONFIGURE_DEPENDS api/*.h)
set(binding "${CMAKE_CURRENT_BINARY_DIR}/binding.c")
add_custom_command(
  OUTPUT "${binding}"
  COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_SOURCE_DIR}/python/emit_binding.py" "${binding}"
  DEPENDS python/emit_binding.py python/primcache.h ${api})

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
include_directories(.)
include_directories(SYSTEM "${ONEDNN_INCLUDE_DIR}")
link_libraries(OpenMP::OpenMP_CXX)
add_compile_options(
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>"
  -fno-plt
  "-ffile-prefix-map=${CMAKE_CURRENT_SOURCE_DIR}=native"
  "-ffile-prefix-map=${CMAKE_CURRENT_BINARY_DIR}=build")
if(PRIMCACHE_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  # Instrumenting every inlined copy of a kernel's loops takes eight times as long to compile.
  add_compile_options(${sanitizers} -O1 -fno-inline -g1 -fno-omit-frame-pointer)
  add_link_options(${sanitizers})
endif()

file(GLOB sources CONFIGURE_DEPENDS runtime/*.cpp onednn/*.cpp python/*.cpp kernels/builds.cpp)
python_add_library(_native MODULE "${binding}" ${sources})
set_target_properties(_native PROPERTIES SUFFIX ".abi3.so" SKIP_BUILD_RPATH ON)
target_compile_definitions(_native PRIVATE Py_LIMITED_API=0x030A0000)
target_link_libraries(_native PRIVATE ${CMAKE_DL_LIBS})

# Of an inline function that several objects have, the linker keeps the first copy. So the builds
# go from the lowest instruction set up, and none can end up calling the code of a higher one.
file(GLOB kernels CONFIGURE_DEPENDS kernels/*/*.cpp)
function(build_kernels isa lanes)
  add_library(${isa} OBJECT ${kernels})
  target_compile_definitions(${isa} PRIVATE PC_ISA=${isa} PC_LANES=${lanes})
  # A kernel says where it fuses a multiplication and an addition, since torch's rounding matters.
  target_compile_options(${isa} PRIVATE -ffp-contract=off ${ARGN})
  target_link_libraries(_native PRIVATE "$<FILTER:$<TARGET_OBJECTS:${isa}>,EXCLUDE,cmake_pch>")
  add_dependencies(_native ${isa})
  # Elsewhere this would keep ccache from sharing objects between trees.
  if(PRIMCACHE_SANITIZE)
    target_precompile_headers(${isa} PRIVATE runtime/step.hpp kernels/formats/elements.hpp)
  endif()
endfunction()
build_kernels(portable 4)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  build_kernels(avx2 8 -mavx2 -mfma -mf16c)
  if(PRIMCACHE_EMULATE)
    # Each inlined copy of an operation that no register holds takes long to compile.
    build_kernels(avx512 16 -mavx2 -O1 -fno-inline -Wno-psabi)
    target_compile_definitions(avx2 PRIVATE PC_EMULATES)
    set_source_files_properties(kernels/builds.cpp PROPERTIES COMPILE_DEFINITIONS PC_EMULATES)
  else()
    build_kernels(avx512 16 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
  endif()
endif()

install(TARGETS _native DESTINATION primcache)
