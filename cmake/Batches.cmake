# Parsing CUDA's headers takes several times as long as compiling a kernel, so files share units.

set(ATTENTILE_BATCH_SIZE 12 CACHE STRING "The most generated kernels or GPU test files in one unit")

# Appends to `result` the translation units STEM_1.EXTENSION and so on, which between them include
# the files given after `extension`.
function(attentile_batch result stem extension)
  list(LENGTH ARGN count)
  math(EXPR batches "(${count} + ${ATTENTILE_BATCH_SIZE} - 1) / ${ATTENTILE_BATCH_SIZE}")
  list(TRANSFORM ARGN REPLACE ".+" "#include \"\\0\"\n" OUTPUT_VARIABLE lines)
  foreach(batch RANGE 1 ${batches})
    math(EXPR begin "(${batch} - 1) * ${count} / ${batches}")
    math(EXPR length "${batch} * ${count} / ${batches} - ${begin}")
    list(SUBLIST lines ${begin} ${length} own_lines)
    list(JOIN own_lines "" text)
    file(CONFIGURE OUTPUT ${stem}_${batch}.${extension} CONTENT "${text}")
    list(APPEND ${result} ${stem}_${batch}.${extension})
  endforeach()
  set(${result} ${${result}} PARENT_SCOPE)
endfunction()
