# Defines the target ortcache::ortcache for find_package(ortcache). The paths follow this file, so
# the folder can be copied anywhere.
if(NOT EXISTS "${CMAKE_CURRENT_LIST_DIR}/libortcache.so")
  set(ortcache_FOUND FALSE)
  set(ortcache_NOT_FOUND_MESSAGE "ortcache was installed without a C compiler, or not on Linux")
elseif(NOT TARGET ortcache::ortcache)
  add_library(ortcache::ortcache SHARED IMPORTED)
  set_target_properties(ortcache::ortcache PROPERTIES
    IMPORTED_LOCATION "${CMAKE_CURRENT_LIST_DIR}/libortcache.so"
    IMPORTED_SONAME libortcache.so
    INTERFACE_INCLUDE_DIRECTORIES "${CMAKE_CURRENT_LIST_DIR}")
endif()
