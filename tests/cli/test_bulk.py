"""`embed`, `generate --input` and `transcribe`, against the unmodified libraries."""

import csv
import json
import random
import re

import jsonschema
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer

from inference import families, records
from inference.bulk import embedding, generation
from inference.hf.generation import stream
from inference.hf.transcription.transcriber import Transcriber
from tests.cli import saved
from tests.hf import real_templates
from tests.serve import running, tool_user
from tests.transcription import files, models

ROWS = [{"id": "007", "text": 'Café, "au" lait; hot'}, {"id": "", "text": "two\nlines"}, {"id": "-3", "text": "c"}]
TABLES = {
    "clean": 'id,text\n007,"Café, ""au"" lait; hot"\n,"two\nlines"\n-3,c\n',
    "excel": '\ufeffid;text;;\r\n007;"Café, ""au"" lait; hot";;\r\n;;;\r\n;"two\r\nlines";;\r\n-3;c;;\r\n;;;\r\n',
    "tabs": '\n\nid\ttext\n007\tCafé, "au" lait; hot\n\n\t"two\nlines"\n-3\tc',
    "quoted": 'sep=,\r"id", "text"\r"007", "Café, ""au"" lait; hot"\r"", "two\rlines"\r"-3", "c"\r',
}


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return saved.save(tmp_path_factory.mktemp("embedder"), "bert", transformers.AutoModel)


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, rows):
    with open(name, "w", encoding="utf-8") as file:
        file.writelines(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows)
    return name


def read(name):
    with open(name, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file) if name.endswith(".csv") else map(json.loads, file))


def random_texts(count, longest):
    rng = random.Random(0)
    return ["".join(rng.choices("abcdefgh", k=rng.randint(1, longest))) for _ in range(count)]


@pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)
def test_a_table_is_read_as_spreadsheets_save_it(table, tmp_path):
    (path := tmp_path / "a.csv").write_bytes(table.encode())
    assert [(record.fields, record.error) for record in records.Records(path, "csv")] == [(row, None) for row in ROWS]


def test_a_table_of_one_column_has_no_delimiter(tmp_path):
    (path := tmp_path / "a.csv").write_text('Text\none, two; three\n"four, five"\n')
    assert [record.text for record in records.Records(path, "csv")] == ["one, two; three", "four, five"]


def test_embed_gives_the_librarys_vectors_in_the_inputs_order(cli, embedder, monkeypatch):
    monkeypatch.setattr(embedding, "WINDOW_ROWS", 70)
    texts = random_texts(150, 80)
    arguments = "--input", write("in.jsonl", [{"id": [at], "body": text} for at, text in enumerate(texts)])
    options = "--column", "body", "--truncate", "--dimensions", 7
    result = cli("embed", "--model", embedder, *arguments, "--output", "out.jsonl", *options)
    rows, too_long = read("out.jsonl"), [len(text) > 64 for text in texts]
    assert result.status == 0 and f"150 rows, {sum(too_long)} truncated" in result.err
    assert [(row["id"], row["body"]) for row in rows] == [([at], text) for at, text in enumerate(texts)]
    assert [row["truncated"] for row in rows] == too_long
    expected = SentenceTransformer(str(embedder)).encode(texts, convert_to_tensor=True, truncate_dim=7)
    torch.testing.assert_close(torch.tensor([row["embedding"] for row in rows]), expected)


@pytest.mark.parametrize(
    ("name", "lines", "causes"),
    [
        ("in.txt", ["a", "", "x" * 99, "y" * 300, "b"], {3: "99 tokens.*--truncate", 4: "more than 200 characters"}),
        (
            "in.jsonl",
            [{"text": "a"}, '{"text": "', {"text": 5}, {"text": " "}, {"text": "\ud83d"}, {"id": 1}, {"text": "b"}],
            {2: "not valid JSON", 3: "not a string", 4: "blank", 5: "surrogate", 6: "the keys"},
        ),
        (
            "in.csv",
            ["id,text", "1,a", "2,c,d", '3,"c"d', "4,", "5,b"],
            {3: "more cells", 4: "not valid CSV", 5: "blank"},
        ),
    ],
)
def test_bad_rows_are_named_and_the_rest_are_done(name, lines, causes, cli, embedder, monkeypatch):
    monkeypatch.setattr(records, "MAX_ROW_CHARACTERS", 200)
    monkeypatch.setattr(records, "_TOO_LONG", "it has more than 200 characters")
    result = cli("embed", "--model", embedder, "--input", write(name, lines), "--output", "out.csv")
    first, *bad, last = read("out.csv")
    assert result.status == 1 and f"{len(causes)} failed" in result.err
    for row, (line, cause) in zip(bad, causes.items(), strict=True):
        assert re.search(cause, row["error"]) and not row["embedding"]
        assert f"{name}, line {line}: {row['error']}" in result.err
    expected = SentenceTransformer(str(embedder)).encode(["a", "b"], convert_to_tensor=True)
    torch.testing.assert_close(torch.tensor([json.loads(row["embedding"]) for row in (first, last)]), expected)


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        (TABLES["clean"].encode("cp1252"), "", r"not UTF-8.*Caf\\xe9.*--encoding"),
        (TABLES["clean"].encode("utf-16-le"), "", "not UTF-8"),
        (b"id,body\n1,a\n", "", r"must be a header with 'text', but it has \['id', 'body'\]. --column"),
        (b"text,id,id\na,1,2\n", "", "several columns are named 'id'"),
        (b'id,text\n1,"open\n2,b\n3,"c"\n', "", "line 2: a quote is not closed"),
        (b"id,text\n", "", "is empty"),
        (b"text\na\n", "--encoding hex", "not a text encoding"),
        (b"text\na\n", "--output out.npy", "must end in"),
        (b"text\na\n", "--output in.csv", "never overwritten"),
        (b"text\na\n", "--output no/out.csv", "does not exist"),
        (b"text\na\n", "--dimensions 49", "have 48 dimensions"),
        (b"text\na\n", "--prompt-name other", "no such prompt"),
    ],
)
def test_a_bad_file_or_option_is_refused_and_nothing_is_written(content, options, cause, cli, embedder, tmp_path):
    (tmp_path / "in.csv").write_bytes(content)
    options += "" if "--output" in options else " --output out.csv"
    assert re.search(cause, cli("embed", "--model", embedder, "--input", "in.csv", *options.split()).error())
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"in.csv": content}


def test_an_encoding_can_be_named_and_no_column_is_replaced(cli, embedder, tmp_path):
    (tmp_path / "in.csv").write_bytes(TABLES["clean"].replace("id", "embedding").encode("cp1252"))
    assert cli("embed", "--model", embedder, "--input", "in.csv", "--output", "o.csv", "--encoding=cp1252").status == 0
    assert [{"id": row["embedding"], "text": row["text"]} for row in read("o.csv")] == ROWS
    assert all(len(json.loads(row["new_embedding"])) == 48 for row in read("o.csv"))


@pytest.mark.filterwarnings("ignore:.*keeps its stock forward")
@pytest.mark.parametrize("path", ["native", "torch processors", "unfused"])
def test_generate_answers_each_prompt_as_stock_does(path, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(generation, "WINDOW_ROWS", 5)
    monkeypatch.setattr(stream, "MAX_LOGIT_ROWS", 6)
    folder = saved.save(tmp_path / "model", "llama", chat_template=saved.CHAT_TEMPLATE)
    config = transformers.GenerationConfig(eos_token_id=[2, *range(10, 20)], pad_token_id=0)
    config.no_repeat_ngram_size = 1 if path == "torch processors" else None
    config.save_pretrained(folder)
    if path == "unfused":
        monkeypatch.delitem(families.FAMILIES, "llama")
    texts = random_texts(14, 30)
    arguments = "--input", write("in.txt", ["x" * 60, *texts]), "--output", "out.jsonl", "--max-new-tokens", 8
    assert cli("generate", "--model", folder, *arguments).status == 1
    refused, *rows = read("out.jsonl")
    assert "65 tokens, and the model has room for 57" in refused["error"]
    stock, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(folder), saved.tokenizer()
    for text, row in zip(texts, rows, strict=True):
        ids = tokenizer(f"Q:{text} A:", return_tensors="pt").input_ids
        tokens = stock.generate(ids, max_new_tokens=8)[0, ids.shape[1] :].tolist()
        stops = tokens[-1] in config.eos_token_id
        response = tokenizer.decode(tokens[: len(tokens) - stops], skip_special_tokens=True)
        assert row == {"prompt": text, "response": response, "finish_reason": "stop" if stops else "length"}
    assert {row["finish_reason"] for row in rows} == {"stop", "length"}


def test_a_prompt_that_breaks_the_model_fails_alone(cli, tmp_path):
    model = running.decoder(tie_word_embeddings=False)
    model.model.embed_tokens.weight[running.tokenizer().encode("~")] = torch.nan
    texts = ["a", "b", "c~", "d", "e", "~f", "g"]
    arguments = "--input", write("in.txt", texts), "--output", "out.jsonl", "--max-new-tokens", 1, "--raw"
    write("config.json", [{"self_check": False}])
    result = cli("generate", "--model", running.save(tmp_path / "model", model), *arguments, "--config", "config.json")
    assert result.status == 1, result.err
    assert ["not finite" in row.get("error", "") for row in read("out.jsonl")] == ["~" in text for text in texts]


def test_answers_follow_a_schema(cli, tmp_path):
    folder = running.save(tmp_path / "model", running.decoder())
    schema = {"properties": {"n": {"enum": [1, 22, "é"]}}, "required": ["n"], "additionalProperties": False}
    schema["type"] = "object"
    (tmp_path / "schema.json").write_text(json.dumps(schema), encoding="utf-8-sig")
    options = "--model", folder, "--response-format", "schema.json", "--temperature", 5, "--seed", 0
    assert cli("generate", *options, "--input", write("in.txt", ["Hi"] * 20), "--output", "out.jsonl").status == 0
    answers = {row["response"] for row in read("out.jsonl")}
    assert len(answers) > 1
    for answer in *answers, cli("generate", *options, "--prompt", "Hi").out.splitlines()[0]:
        jsonschema.validate(json.loads(answer), schema)


def test_reasoning_is_kept_out_of_the_response(cli, tmp_path):
    folder = tool_user.save(tmp_path / "model")
    (folder / "chat_template.jinja").write_text(real_templates.template("qwen3"))
    (tmp_path / "schema.json").write_text('{"const": [1]}')
    options = "--model", folder, "--response-format", "schema.json"
    assert cli("generate", *options, "--input", write("in.txt", ["Hi"]), "--output", "out.jsonl").status == 0
    expected = {"prompt": "Hi", "response": "[1]", "reasoning": tool_user.REASONING, "finish_reason": "stop"}
    assert read("out.jsonl") == [expected]


def test_a_csv_output_holds_no_new_formula(cli, tmp_path):
    folder = running.save(tmp_path / "model", running.reciter("!=A1"))
    rows = [{"prompt": "@!", "=n": "-5", "m": "-5+A1"}]
    assert (
        cli("generate", "--model", folder, "--raw", "--input", write("in.jsonl", rows), "--output", "o.csv").status == 0
    )
    expected = {"prompt": "'@!", "'=n": "-5", "m": "'-5+A1", "response": "'=A1", "finish_reason": "stop", "error": ""}
    assert read("o.csv") == [expected]


def test_transcribe_writes_each_kind_of_output(cli, tmp_path):
    model, processor = models.ctc(tmp_path)
    command = "transcribe", "--model", models.save(tmp_path / "model", model, processor)
    names = ["calls/a.wav", "calls/old/a.wav"]
    (tmp_path / "calls/old").mkdir(parents=True)
    for seed, name in enumerate(names):
        (tmp_path / name).write_bytes(files.written(files.noise(0.5, seed)))
    first, second = (Transcriber(model, processor).transcribe(tmp_path / name) for name in names)
    assert first.text and first.text != second.text

    assert cli(*command, *names).out == f"{first.text}\n{second.text}\n"
    assert cli(*command, names[0], "--output", "a.vtt").status == 0
    assert (tmp_path / "a.vtt").read_text() == first.render("vtt")
    assert "holds one transcript" in cli(*command, *names, "--output", "both.srt").error()
    assert cli(*command, *names, "gone.wav", "--format", "srt", "--output", "subtitles").status == 1
    written = {path.name: path.read_text() for path in (tmp_path / "subtitles").iterdir()}
    assert written == {"a.srt": first.render("srt"), "a-2.srt": second.render("srt")}

    listed = write("calls/list.csv", ["id;path", "1;old/a.wav", "2;list.csv"])
    assert cli(*command, "--input", listed, "--output", "out.jsonl", "--words").status == 1
    good, bad = read("out.jsonl")
    assert (good["id"], good["text"]) == ("1", second.text) and "list.csv" in bad["error"]
    assert [word["word"] for word in good["words"]] == second.text.split()
