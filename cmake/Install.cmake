# The "python" component is what a wheel holds beside the Python sources. It leaves out the emulator.

if(ATTENTILE_TORCH)
  install(TARGETS attentile attentile_torch
          LIBRARY DESTINATION attentile/lib COMPONENT python EXCLUDE_FROM_ALL)
endif()
