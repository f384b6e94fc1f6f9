# Lists the GPU sources, and turns the rows of each back end's kernels.cmake into translation units.

# These are macros, since they add to the lists of attentile_backend_sources.
macro(add_unit pass Pass family Family tail fields)
  set(pass ${pass})
  set(Pass ${Pass})
  set(Family ${Family})
  set(name ${pass}_${tail})
  if(name MATCHES "${ATTENTILE_KERNELS}")
    set(type ${Pass}_${tail})
    set(shape "${fields}")
    set(footprint "{}")
    if(backend STREQUAL "portable")
      set(footprint "${Pass}Config<${type}>::footprint()")
    endif()
    configure_file(${source}/gpu/kernel_row.in ${generated}/${backend}_rows/${name}.h @ONLY)
    list(APPEND ${pass}_rows ${backend}_rows/${name}.h)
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

macro(any_keys_kernel dtype heads)
  string(TOUPPER ATTENTILE_DTYPE_${dtype} dtype_value)
  add_unit(sparse Sparse sparse Sparse ${dtype}_h${heads}
           "${dtype_value}, ATTENTILE_KEYS_PLAIN, ${heads}, true, true")
endmacro()

macro(backward_kernel head value rows columns row_stages column_stages makes scores)
  string(TOLOWER ${makes} lower_makes)
  add_kernel_units(backward Backward ${head} ${value} ${rows} ${columns} ${scores}
                   r${row_stages}s${column_stages}_${lower_makes}
                   "${row_stages}, ${column_stages}, Makes::k${makes}" ${ARGN})
endmacro()

# Appends kernels, named from src/ and without an extension, to `units`.
macro(add_kernel_files)
  foreach(kernel ${ARGN})
    if(extension STREQUAL "cu")
      list(APPEND units ${source}/${kernel}_kernel.cu)
    else()
      string(REPLACE / _ name ${kernel})
      file(CONFIGURE OUTPUT ${generated}/${name}_kernel.cpp
           CONTENT "#include \"${kernel}_kernel.cu\"\n")
      list(APPEND units ${generated}/${name}_kernel.cpp)
    endif()
  endforeach()
endmacro()

# The next two set `result` to sources: for nvcc with the extension "cu", or for the emulator, with
# its subset of the kernels, with "cpp". First those of one back end, hopper or portable.
function(attentile_backend_sources result backend extension)
  set(source ${PROJECT_SOURCE_DIR}/src)
  set(generated ${PROJECT_BINARY_DIR}/generated)
  include(${source}/${backend}/kernels.cmake)
  list(LENGTH passes count)
  message(STATUS "Kernel instantiations (${backend}, .${extension}): ${count}")
  set(list ${generated}/${backend}_list_${extension}.cpp)
  configure_file(${source}/gpu/kernel_list.in ${list} @ONLY)
  list(REMOVE_DUPLICATES passes)
  foreach(pass ${passes})
    attentile_batch(units ${generated}/${backend}_${pass}_rows ${extension} ${${pass}_rows})
  endforeach()
  foreach(kernel indexer nsa_keys nsa_rows sparse_terms two_segment)
    add_kernel_files(${backend}/${kernel})
  endforeach()
  set(${result} ${units} ${list} ${source}/${backend}/two_segment_plan.cpp PARENT_SCOPE)
endfunction()

# And those that both back ends use.
function(attentile_common_sources result extension)
  set(source ${PROJECT_SOURCE_DIR}/src)
  set(generated ${PROJECT_BINARY_DIR}/generated)
  add_kernel_files(
    gpu/backward_rows gpu/fp8_channels gpu/fp8_images gpu/line_schedule gpu/mask_summary
    gpu/mask_tiles gpu/merge_parts gpu/nsa_backward gpu/nsa_select gpu/optional_gradients
    gpu/schedule gpu/short_decode gpu/sparse_backward gpu/sparse_merge gpu/topk gpu/wide_backward
    portable/append portable/compress portable/compress_backward portable/convert
    portable/indexer_loss portable/merge portable/pooling portable/prepare_query
    portable/write_cache)
  foreach(host attention_plan backward_plan decode_call decode_plan device forward_plan fp8_plan
               indexer_plan nsa_plan plan_parts short_decode_plan sparse_backward_plan sparse_plan
               tile_choice widened_plan)
    list(APPEND units ${source}/gpu/${host}.cpp)
  endforeach()
  set(${result} ${units} PARENT_SCOPE)
endfunction()
