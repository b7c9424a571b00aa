// The one pybind11 file. `module.<op>_<dtype>(**fields)` binds a kernel to its params and returns it as `Calls`.
#include <pybind11/pybind11.h>

#include <cstring>

#include "kernel.h"

namespace py = pybind11;

namespace {

struct Calls {
  std::vector<fi::Call> list;
};

template <class T>
void set(fi::Call& call, const fi::Field& field, T value) {
  std::memcpy(reinterpret_cast<char*>(call.params.data()) + field.offset, &value, sizeof value);
}

Calls bind(const fi::Kernel& kernel, const py::list& names, const py::kwargs& values) {
  fi::Call call{&kernel, std::vector<uint64_t>((kernel.params_size + 7) / 8)};
  for (size_t i = 0; i < kernel.fields.size(); ++i) {
    const py::handle value = PyDict_GetItem(values.ptr(), names[i].ptr());
    if (!value || values.size() != kernel.fields.size())
      throw py::type_error(kernel.name + " takes exactly these fields: " + kernel.field_names);
    const fi::Field& field = kernel.fields[i];
    switch (field.kind) {
      case fi::Field::kPointer: set(call, field, value.is_none() ? uintptr_t(0) : value.cast<uintptr_t>()); break;
      case fi::Field::kInteger: set(call, field, value.cast<int64_t>()); break;
      case fi::Field::kFloat: set(call, field, value.cast<float>()); break;
    }
  }
  return {{std::move(call)}};
}

}  // namespace

PYBIND11_MODULE(kernels, module) {
  py::class_<Calls>(module, "Calls", py::module_local())
      .def("extend", [](Calls& self, const Calls& more) {
        for (size_t i = 0, n = more.list.size(); i < n; ++i) self.list.push_back(more.list[i]);
      })
      .def("__len__", [](const Calls& self) { return self.list.size(); })
      .def("run", [](const Calls& self, int threads, uintptr_t stream) {
        py::gil_scoped_release released;
        fi::replay(self.list, threads, stream);
      });
  for (const fi::Kernel& kernel : fi::registry()) {
    const py::list names = py::str(kernel.field_names).attr("replace")(",", " ").attr("split")();
    module.def(kernel.name.c_str(), [&kernel, names](const py::kwargs& values) { return bind(kernel, names, values); });
  }
}
