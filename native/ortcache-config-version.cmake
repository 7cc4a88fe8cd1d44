# Every release supports the programs that were written for an earlier one.
file(STRINGS "${CMAKE_CURRENT_LIST_DIR}/ortcache.pc" line REGEX "^Version: ")
string(REPLACE "Version: " "" PACKAGE_VERSION "${line}")
if(PACKAGE_VERSION VERSION_GREATER_EQUAL PACKAGE_FIND_VERSION)
  set(PACKAGE_VERSION_COMPATIBLE TRUE)
endif()
if(PACKAGE_VERSION VERSION_EQUAL PACKAGE_FIND_VERSION)
  set(PACKAGE_VERSION_EXACT TRUE)
endif()
