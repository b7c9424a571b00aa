// The one pybind11 file. `module.<op>_<dtype>(**fields)` binds a kernel to its params and returns it as `Calls`.
#include <pybind11/pybind11.h>

#include <cstring>

#include "kernel.h"
#include "params/collective.h"
#include "params/draft.h"
#include "params/element.h"
#include "params/linear.h"
#include "params/lora.h"
#include "params/sample.h"

namespace py = pybind11;

namespace {

struct Calls {
  std::vector<fi::Call> list;
};

template <class T>
void set(fi::Call& call, const fi::Field& field, T value) {
  std::memcpy(reinterpret_cast<char*>(call.params.data()) + field.offset, &value, sizeof value);
}

void set(fi::Call& call, const fi::Field& field, py::handle value) {
  switch (field.kind) {
    case fi::Field::kPointer: return set(call, field, value.is_none() ? uintptr_t(0) : value.cast<uintptr_t>());
    case fi::Field::kInteger: return set(call, field, value.cast<int64_t>());
    case fi::Field::kFloat: return set(call, field, value.cast<float>());
  }
}

Calls bind(const fi::Kernel& kernel, const py::list& names, const py::kwargs& values) {
  fi::Call call{&kernel, std::vector<uint64_t>((kernel.params_size + 7) / 8)};
  for (size_t i = 0; i < kernel.fields.size(); ++i) {
    const py::handle value = PyDict_GetItem(values.ptr(), names[i].ptr());
    if (!value || values.size() != kernel.fields.size())
      throw py::type_error(kernel.name + " takes exactly these fields: " + kernel.field_names);
    set(call, kernel.fields[i], value);
  }
  return {{std::move(call)}};
}

py::list split(const char* names) { return py::str(names).attr("replace")(",", " ").attr("split")(); }

// `function(threads, stream, *values)` runs a copy of the one call with these fields set anew, several times sooner
// than it could be bound afresh.
py::cpp_function leaving_open(const Calls& calls, const py::tuple& names) {
  const fi::Call& call = calls.list.at(0);
  std::vector<fi::Field> open;
  for (const py::handle name : names)
    open.push_back(call.kernel->fields[split(call.kernel->field_names).attr("index")(name).cast<size_t>()]);
  return py::cpp_function([call, open](int threads, uintptr_t stream, const py::args& values) {
    std::vector<fi::Call> copy{call};
    for (size_t i = 0; i < open.size(); ++i) set(copy[0], open[i], py::handle(values[i]));
    py::gil_scoped_release released;
    fi::replay(copy, threads, stream);
  });
}

// The struct's size, and the name and offset of each field.
template <class Struct>
py::tuple layout() {
  Struct value{};
  py::list offsets;
  const auto add = [&](const void* field) { offsets.append(uintptr_t(field) - uintptr_t(&value)); };
  std::apply([&](auto&... field) { (add(&field), ...); }, value.fields());
  return py::make_tuple(sizeof value, split(Struct::kNames), offsets);
}

}  // namespace

PYBIND11_MODULE(kernels, module) {
  py::class_<Calls>(module, "Calls", py::module_local())
      .def("extend", [](Calls& self, const Calls& more) {
        for (size_t i = 0, n = more.list.size(); i < n; ++i) self.list.push_back(more.list[i]);
      })
      .def("leaving_open", leaving_open)
      .def("__len__", [](const Calls& self) { return self.list.size(); })
      .def("run", [](const Calls& self, int threads, uintptr_t stream) {
        py::gil_scoped_release released;
        fi::replay(self.list, threads, stream);
      });
  // Runs the parts in order, again and again, until their kernels clear the flag in host memory.
  module.def("repeat", [](int threads, uintptr_t stream, uintptr_t flag, const py::args& arguments) {
    std::vector<const Calls*> parts;
    for (const py::handle part : arguments) parts.push_back(part.cast<const Calls*>());
    py::gil_scoped_release released;
    while (*reinterpret_cast<const int64_t*>(flag))
      for (const Calls* part : parts) fi::replay(part->list, threads, stream);
  });
  using namespace py::literals;
  module.attr("structs") =
      py::dict("Step"_a = layout<fi::Step>(), "Token"_a = layout<fi::Token>(),
               "CacheLayer"_a = layout<fi::CacheLayer>(), "SampleSettings"_a = layout<fi::SampleSettings>(),
               "StateLink"_a = layout<fi::StateLink>(), "Mailbox"_a = layout<fi::Mailbox>(),
               "LoraMatrix"_a = layout<fi::LoraMatrix>(), "LoraRow"_a = layout<fi::LoraRow>(),
               "DraftLoop"_a = layout<fi::DraftLoop>(), "DraftSequence"_a = layout<fi::DraftSequence>());
  module.attr("enums") =
      py::dict("ElementType"_a = split(fi::kElementTypeNames), "NormKind"_a = split(fi::kNormKindNames),
               "Activation"_a = split(fi::kActivationNames), "Fault"_a = split(fi::kFaultNames));
  for (const fi::Kernel& kernel : fi::registry()) {
    const py::list names = split(kernel.field_names);
    module.def(kernel.name.c_str(), [&kernel, names](const py::kwargs& values) { return bind(kernel, names, values); });
  }
}
