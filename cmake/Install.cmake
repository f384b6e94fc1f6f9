# A plain install gives the C library, its headers and a CMake package. The "python" component is what
# a wheel holds beside the Python sources, and leaves out the emulator.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/attentile)
install(TARGETS attentile EXPORT attentile INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/attentile TYPE INCLUDE)
install(EXPORT attentile NAMESPACE attentile:: FILE attentileConfig.cmake
        DESTINATION ${package_folder})
write_basic_package_version_file(attentileConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/attentileConfigVersion.cmake DESTINATION ${package_folder})

# A development build's library needs the emulator beside it.
if(TARGET attentile_emulated)
  install(TARGETS attentile_emulated EXPORT attentile)
  set_target_properties(attentile PROPERTIES INSTALL_RPATH "$ORIGIN")
endif()

if(ATTENTILE_TORCH)
  install(TARGETS attentile attentile_torch
          LIBRARY DESTINATION attentile/lib COMPONENT python EXCLUDE_FROM_ALL)
endif()
