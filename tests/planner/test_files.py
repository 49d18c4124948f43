import contextlib
import json
import sys
import tomllib

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from hpdaemon.errors import UsageError
from hpdaemon.planner import count_parameters, load_plan, read_config, search
from tests.planner.plans import DATA

TOML = (DATA / "llama3-8b.toml").read_text()
DOCUMENT = tomllib.loads(TOML)
TEXTS = {
    "toml": TOML,
    "yaml": "# Caf\xe9\n" + yaml.safe_dump(DOCUMENT),
    "json": json.dumps(DOCUMENT, indent=2),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("name", ["plan.{}", "PLAN.{}.txt"])
@pytest.mark.parametrize("kind", TEXTS)
def test_a_file_saved_on_windows_reads_the_same(tmp_path, kind, name, encoding):
    path = tmp_path / name.format(kind)
    path.write_bytes(TEXTS[kind].replace("\n", "\r\n").encode(encoding))
    assert load_plan(path) == load_plan(DATA / "llama3-8b.toml")


def test_a_config_json_beside_the_plan_gives_the_same_plan():
    assert search(load_plan(DATA / "llama3-8b.yaml")) == search(load_plan(DATA / "llama3-8b.toml"))


def test_keys_beside_hf_config_overrule_it_under_either_name(tmp_path):
    (tmp_path / "plan.json").write_text(json.dumps({"model_spec": {"hf_config": str(DATA), "n_layers": 1}}))
    spec = read_config(tmp_path / "plan.json").model_spec
    assert count_parameters(spec) == count_parameters({**DOCUMENT["model_spec"], "n_layers": 1})


def test_yaml_numbers_mean_what_they_look_like(tmp_path):
    (tmp_path / "plan.yml").write_text("model_spec: {n_layers: 032, dim: 4_096, n_heads: 08, seq_len: 1e3}")
    spec = read_config(tmp_path / "plan.yml").model_spec
    assert spec == {"n_layers": 32, "dim": 4096, "n_heads": 8, "seq_len": 1000}


BOMB = "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(60))
REFUSED = {
    "empty.yaml": ("# nothing\n", "is empty"),
    "list.json": ("[1]", "not a list"),
    "comma.json": (
        '{\n"model_spec": {},\n}',
        f"line {2 if sys.version_info >= (3, 13) else 3}.*no comma before",
    ),
    "comment.json": ("// my plan\n{}", "no comments"),
    "empty.json": ("", "is empty"),
    "twice.json": ('{"model_spec": {"dim": 1, "dim": 2}}', "dim is given twice"),
    "twice.yaml": ("model_spec:\n  dim: 1\n  dim: 2", "dim is given twice"),
    "tabs.yaml": ("model_spec:\n\tdim: 1", "line 2.*not tabs"),
    "two.yaml": ("dim: 1\n---\ndim: 2", "expected a single document"),
    "tag.yaml": ("model_spec: !!bool maybe", "does not suit its !!tag"),
    "curly.toml": ("[cluster_spec]\ndevice_type = \u201cH100\u201d", "curly quotes"),
    "bomb.yaml": (BOMB, "aliases"),
    "deep.json": ("[" * 100_000, "nested too deeply"),
    "deep.yaml": ("- " * 5000, "nested too deeply"),
    "deep.toml": ("a." * 100_000 + "a = 1", "nested too deeply"),
    "keys.json": (json.dumps({"model_spec": dict.fromkeys(range(501), 1)}), "more than 500 keys"),
    "large.toml": ("#" * 300_000, "larger than 256 KiB"),
    "digits.toml": ("[model_spec]\ndim = 0x" + "f" * 9000, "a huge number"),
    "binary.toml": ("\0\1", "not text"),
    "lost.toml": ('model_spec = "lost/config.json"', "No such file"),
    "escape.json": ('{"model_spec": {"dim\\n": 1}}', "Did you mean dim"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_file_gets_one_line_that_names_the_cause(tmp_path, name):
    text, words = REFUSED[name]
    (tmp_path / name).write_text(text)
    with pytest.raises(UsageError, match=words) as caught:
        load_plan(tmp_path / name)
    assert "\n" not in str(caught.value)


def test_yaml_runs_no_code(tmp_path):
    (tmp_path / "plan.yaml").write_text(f"model_spec: !!python/object/apply:os.mkdir ['{tmp_path}/made']")
    with pytest.raises(UsageError, match="not valid YAML"):
        load_plan(tmp_path / "plan.yaml")
    assert not (tmp_path / "made").exists()


def test_an_elastic_job_may_load_a_file_that_has_no_plan_at_its_own_size(tmp_path):
    (tmp_path / "plan.toml").write_text(TOML.replace("num_nodes = 8", "num_nodes = 37"))
    config = load_plan(tmp_path / "plan.toml")
    with pytest.raises(UsageError, match="no layout is valid on 296 devices"):
        search(config)


@given(
    kind=st.sampled_from(list(TEXTS)),
    at=st.integers(0, 300),
    cut=st.integers(0, 9),
    junk=st.text("{}[]:=,.-\"'&*!? \n0x", max_size=4),
)
def test_a_damaged_file_is_read_or_refused_and_never_crashes(tmp_path_factory, kind, at, cut, junk):
    path = tmp_path_factory.getbasetemp() / f"damaged.{kind}"
    path.write_text(TEXTS[kind][:at] + junk + TEXTS[kind][at + cut :])
    with contextlib.suppress(UsageError):
        assert count_parameters(load_plan(path).model_spec) > 0
