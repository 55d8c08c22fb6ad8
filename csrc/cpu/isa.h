// The choice of instruction set, as the CPU library exports it to the Python module.
#pragma once

#pragma GCC visibility push(default)
extern "C" {

// The sets that this build and this processor have, best first; null past the last.
const char* leadnet_available_isa(int index);

const char* leadnet_current_isa();

// False, with nothing changed, unless the set is available.
bool leadnet_select_isa(const char* name);
}
#pragma GCC visibility pop
