// leadnet_ext._C: what is not a tensor op. It uses no torch header.
#include <pybind11/pybind11.h>

#include <string>

#include "cpu/isa.h"

namespace py = pybind11;

PYBIND11_MODULE(_C, m) {
  m.attr("compiler") = LEADNET_COMPILER;
  m.attr("version") = LEADNET_VERSION;
  m.def("available_isas", [] {
    py::list names;
    for (int i = 0; leadnet_available_isa(i); ++i) names.append(leadnet_available_isa(i));
    return names;
  });
  m.def("current_isa", &leadnet_current_isa);
  m.def("select_isa", [](const std::string& name) { return leadnet_select_isa(name.c_str()); });
}
