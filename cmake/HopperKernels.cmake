# Turns the rows of src/hopper/kernels.cmake into translation units.

set(ATTENTILE_KERNEL_TABLE ${PROJECT_SOURCE_DIR}/src/hopper/kernels.cmake
    CACHE FILEPATH "The table of Hopper kernels; name another to try other tiles")

# One row. A macro, since it adds to the lists of attentile_hopper_sources.
macro(forward_kernel head value rows keys q_stages kv_stages q_source scores)
  string(COMPARE EQUAL ${q_source} registers q_in_registers)
  string(COMPARE EQUAL ${scores} general general)
  set(emulated_dtypes ${ARGN})
  foreach(dtype bf16 fp16)
    set(name forward_${dtype}_d${head}v${value}_${rows}x${keys}_q${q_stages}kv${kv_stages}_${q_source}_${scores})
    if(name MATCHES "${ATTENTILE_KERNELS}" AND (extension STREQUAL "cu" OR dtype IN_LIST emulated_dtypes))
      string(TOUPPER ${dtype} upper_dtype)
      string(REPLACE forward_ Forward_ type ${name})
      string(JOIN ", " shape ATTENTILE_DTYPE_${upper_dtype} ${head} ${value} ${rows} ${keys}
             ${q_stages} ${kv_stages} "${q_in_registers} == 1" "${general} == 1")
      configure_file(${hopper}/forward_unit.in ${generated}/${name}.${extension} @ONLY)
      list(APPEND units ${generated}/${name}.${extension})
      string(APPEND declarations "extern const ForwardKernel k${type};\n")
      string(APPEND addresses "&k${type}, ")
    endif()
  endforeach()
endmacro()

# Sets `result` to the Hopper back end's sources: for nvcc with the extension "cu", or for the
# emulator, with its subset of the kernels, with "cpp".
function(attentile_hopper_sources result extension)
  set(hopper ${PROJECT_SOURCE_DIR}/src/hopper)
  set(generated ${PROJECT_BINARY_DIR}/generated)
  include(${ATTENTILE_KERNEL_TABLE})
  list(LENGTH units count)
  if(count EQUAL 0)
    message(FATAL_ERROR "ATTENTILE_KERNELS is '${ATTENTILE_KERNELS}', which matches no kernel")
  endif()
  message(STATUS "Hopper kernel instantiations (.${extension}): ${count}")
  configure_file(${hopper}/forward_list.in ${generated}/kernel_list_${extension}.cpp @ONLY)

  foreach(kernel schedule_kernel mask_summary_kernel backward_rows_kernel optional_gradients_kernel)
    if(extension STREQUAL "cu")
      list(APPEND units ${hopper}/${kernel}.cu)
    else()
      file(CONFIGURE OUTPUT ${generated}/${kernel}.cpp CONTENT "#include \"hopper/${kernel}.cu\"\n")
      list(APPEND units ${generated}/${kernel}.cpp)
    endif()
  endforeach()
  set(${result} ${units} ${generated}/kernel_list_${extension}.cpp ${hopper}/attention.cpp
      ${hopper}/forward_choice.cpp PARENT_SCOPE)
endfunction()
