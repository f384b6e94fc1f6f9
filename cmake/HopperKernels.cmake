# Sets `result` to the Hopper back end's sources: with nvcc for the "cu" extension, and the
# emulator's subset of the kernels for "cpp".
function(attentile_hopper_sources result extension)
  set(${result} "" PARENT_SCOPE)
endfunction()
