# Turns ATTENTILE_ARCHITECTURES into the list `architectures`.

# Code for 8.0 also runs on 8.6 and 8.9, but only the last has FP8 instructions.
set(all_architectures 80 89 90 100 120)

string(REPLACE , ";" architectures "${ATTENTILE_ARCHITECTURES}")
if(architectures STREQUAL "native")
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE cards RESULT_VARIABLE failed ERROR_QUIET)
  string(REPLACE . "" cards "${cards}")
  string(REGEX MATCHALL "[0-9]+" architectures "${cards}")
  list(FILTER architectures EXCLUDE REGEX "^[0-7][0-9]$")
  if(failed OR NOT architectures)
    set(architectures all)
  endif()
endif()
if(architectures STREQUAL "all")
  set(architectures ${all_architectures})
endif()
list(REMOVE_DUPLICATES architectures)

foreach(architecture IN LISTS architectures)
  if(NOT architecture MATCHES "^[0-9]+$" OR architecture LESS 80)
    message(FATAL_ERROR "ATTENTILE_ARCHITECTURES has '${architecture}'; it takes native, all, or "
                        "compute capabilities from 80 up, such as 80,90")
  endif()
endforeach()
