# Turns the rows of src/hopper/kernels.cmake into translation units.

set(ATTENTILE_KERNEL_TABLE ${PROJECT_SOURCE_DIR}/src/hopper/kernels.cmake
    CACHE FILEPATH "The table of Hopper kernels; name another to try other tiles")

# These are macros, since they add to the lists of attentile_hopper_sources.
macro(add_unit pass Pass family Family tail fields)
  set(pass ${pass})
  set(Pass ${Pass})
  set(Family ${Family})
  set(name ${pass}_${tail})
  if(name MATCHES "${ATTENTILE_KERNELS}")
    set(type ${Pass}_${tail})
    set(shape "${fields}")
    configure_file(${hopper}/kernel_row.in ${generated}/rows/${name}.h @ONLY)
    list(APPEND ${pass}_rows rows/${name}.h)
    list(APPEND passes ${pass})
    string(APPEND declarations "extern const ${Family}Kernel k${type};\n")
    string(APPEND ${family}_addresses "&k${type}, ")
  endif()
endmacro()

# The arguments past the named ones are the types that the emulator builds.
macro(add_units pass Pass family Family tail fields)
  set(emulated_dtypes ${ARGN})
  foreach(dtype bf16 fp16)
    if(extension STREQUAL "cu" OR dtype IN_LIST emulated_dtypes)
      string(TOUPPER ${dtype} upper_dtype)
      string(REPLACE DTYPE ATTENTILE_DTYPE_${upper_dtype} typed_fields "${fields}")
      add_unit(${pass} ${Pass} ${family} ${Family} ${dtype}_${tail} "${typed_fields}")
    endif()
  endforeach()
endmacro()

macro(add_kernel_units pass Pass head value rows columns scores variant fields)
  string(COMPARE EQUAL ${scores} general general)
  string(COMPARE EQUAL ${scores} custom custom)
  add_units(${pass} ${Pass} ${pass} ${Pass}
            d${head}v${value}_${rows}x${columns}_${variant}_${scores}
            "{DTYPE, ${head}, ${value}, ${rows}, ${columns}, ${general} == 1, ${custom} == 1}, ${fields}"
            ${ARGN})
endmacro()

macro(decode_kernel Kind width rows keys cache)
  string(TOLOWER ${Kind} kind)
  string(COMPARE EQUAL ${cache} fp8 fp8)
  add_units(${kind} ${Kind} decode Decode d${width}_${rows}x${keys}_${cache}
            "DTYPE, ${width}, ${rows}, ${keys}, ${fp8} == 1" ${ARGN})
endmacro()

macro(forward_kernel head value rows keys q_stages kv_stages q_source loads scores)
  string(COMPARE EQUAL ${q_source} registers q_in_registers)
  string(COMPARE EQUAL ${loads} gather gathers)
  add_kernel_units(forward Forward ${head} ${value} ${rows} ${keys} ${scores}
                   q${q_stages}kv${kv_stages}_${q_source}_${loads}
                   "${q_stages}, ${kv_stages}, ${q_in_registers} == 1, ${gathers} == 1" ${ARGN})
endmacro()

macro(fp8_kernel dots width rows keys q_stages kv_stages weights)
  string(REPLACE e4m3 fp8_e4m3 dtype ${dots})
  string(TOUPPER ATTENTILE_DTYPE_${dtype} dtype)
  string(COMPARE EQUAL ${weights} repaired repairs)
  string(COMPARE EQUAL ${weights} custom custom)
  add_unit(fp8 Fp8 fp8 Fp8 d${width}_${rows}x${keys}_q${q_stages}kv${kv_stages}_${dots}_${weights}
           "{${dtype}, ${width}, ${width}, ${rows}, ${keys}, true, ${custom} == 1}, ${q_stages}, ${kv_stages}, ${repairs} == 1")
endmacro()

macro(add_sparse_unit dtype heads cache emulated fp8_bytes suffix has_segments)
  string(TOUPPER ATTENTILE_DTYPE_${dtype} dtype_value)
  string(REPLACE same ATTENTILE_KEYS_PLAIN format ${cache})
  string(REPLACE fp8 ATTENTILE_KEYS_${fp8_bytes}_BYTES format ${format})
  if(extension STREQUAL "cu" OR "${emulated}")
    add_unit(sparse Sparse sparse Sparse ${dtype}_h${heads}_${cache}${suffix}
             "${dtype_value}, ${format}, ${heads}, ${has_segments}")
  endif()
endmacro()

macro(sparse_kernel)
  add_sparse_unit(${ARGN} 656 "" false)
endmacro()

macro(segments_kernel)
  add_sparse_unit(${ARGN} 584 _segments true)
endmacro()

macro(backward_kernel head value rows columns row_stages column_stages makes scores)
  string(TOLOWER ${makes} lower_makes)
  add_kernel_units(backward Backward ${head} ${value} ${rows} ${columns} ${scores}
                   r${row_stages}s${column_stages}_${lower_makes}
                   "${row_stages}, ${column_stages}, Makes::k${makes}" ${ARGN})
endmacro()

# Sets `result` to the Hopper back end's sources: for nvcc with the extension "cu", or for the
# emulator, with its subset of the kernels, with "cpp".
function(attentile_hopper_sources result extension)
  set(hopper ${PROJECT_SOURCE_DIR}/src/hopper)
  set(generated ${PROJECT_BINARY_DIR}/generated)
  include(${ATTENTILE_KERNEL_TABLE})
  list(LENGTH passes count)
  if(count EQUAL 0)
    message(FATAL_ERROR "ATTENTILE_KERNELS is '${ATTENTILE_KERNELS}', which matches no kernel")
  endif()
  message(STATUS "Hopper kernel instantiations (.${extension}): ${count}")
  configure_file(${hopper}/kernel_list.in ${generated}/kernel_list_${extension}.cpp @ONLY)
  list(REMOVE_DUPLICATES passes)
  foreach(pass ${passes})
    attentile_batch(units ${generated}/${pass}_rows ${extension} ${${pass}_rows})
  endforeach()

  foreach(kernel
      hopper/backward_rows_kernel hopper/fp8_channels_kernel hopper/fp8_images_kernel
      hopper/indexer_kernel hopper/line_schedule_kernel hopper/mask_summary_kernel
      hopper/mask_tiles_kernel
      hopper/merge_parts_kernel hopper/nsa_backward_kernel hopper/nsa_select_kernel
      hopper/nsa_selection_kernel hopper/optional_gradients_kernel hopper/schedule_kernel
      hopper/sparse_backward_kernel hopper/sparse_merge_kernel hopper/topk_kernel
      hopper/two_segment_kernel hopper/wide_backward_kernel portable/append_kernel
      portable/compress_backward_kernel portable/compress_kernel portable/convert_kernel
      portable/indexer_loss_kernel portable/merge_kernel portable/pooling_kernel
      portable/prepare_query_kernel portable/write_cache_kernel)
    if(extension STREQUAL "cu")
      list(APPEND units ${PROJECT_SOURCE_DIR}/src/${kernel}.cu)
    else()
      cmake_path(GET kernel FILENAME name)
      file(CONFIGURE OUTPUT ${generated}/${name}.cpp CONTENT "#include \"${kernel}.cu\"\n")
      list(APPEND units ${generated}/${name}.cpp)
    endif()
  endforeach()
  foreach(host attention_plan backward_plan decode_plan forward_plan fp8_plan plan_parts tile_choice
               indexer_plan nsa_plan sparse_backward_plan sparse_plan two_segment_plan widened_plan)
    list(APPEND units ${hopper}/${host}.cpp)
  endforeach()
  set(${result} ${units} ${generated}/kernel_list_${extension}.cpp PARENT_SCOPE)
endfunction()
