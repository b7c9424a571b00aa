"""Writes changed copies of GGUF files with the gguf library."""

import gguf
import pytest
from transformers.integrations.gguf import gguf_config_mapping, gguf_tokenizer_mapping

needs_new_mappings = pytest.mark.skipif(
    "lfm2" not in gguf_config_mapping.GGUF_CONFIG_ARCHS
    or not hasattr(gguf_tokenizer_mapping, "GGUF_PRE_TOKENIZER_SPLITS"),
    reason="needs the GGUF mappings of a newer transformers",
)


def rewrite(source, path, keys=None, tensors=None, dequantize=False):
    """Copy a file with other `keys`, and other `tensors` as pairs of data and type. None removes either."""
    reader, keys, tensors = gguf.GGUFReader(source), dict(keys or {}), dict(tensors or {})
    architecture = keys.pop("general.architecture", reader.fields["general.architecture"].contents())
    writer = gguf.GGUFWriter(path, architecture)
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")) and key not in keys:
            writer.add_key_value(key, field.contents(), *field.types)
    for key, value in keys.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    stored = {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    for name, tensor in (stored | tensors).items():
        if tensor is not None:
            data, kind = (gguf.quants.dequantize(*tensor), None) if dequantize else tensor
            writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
