"""Tools from training to use, on a tiny model that has learnt three conversations by heart."""

import io
import json
from collections import Counter

import pytest
from datasets import Dataset

from morph_trl import (
    MorphConfig,
    MorphGRPOConfig,
    MorphGRPOTrainer,
    generate_with_tools,
    get_task,
    load_model,
    read_dataset,
)
from morph_trl.cli.main import main
from morph_trl.data.chat import as_messages
from morph_trl.data.layouts.turns import as_tools
from morph_trl.evaluation import evaluate, mine
from morph_trl.features.tools import calculator
from morph_trl.features.tools.evaluation import first_differing_turn, strip_tool_turns
from morph_trl.features.tools.notes import with_calls
from morph_trl.features.tools.tasks.multiplication import spelled_out
from morph_trl.features.tools.toolbox import Toolbox
from morph_trl.features.tools.trained import trained_tools
from morph_trl.models.loading import load_tokenizer
from morph_trl.pipeline.inputs import gather_inputs
from morph_trl.rewards import tool_call_penalty
from morph_trl.stage.parsing import parse_stage
from morph_trl.utils.errors import MorphError
from tests.data.spans import assistant, prepared, published, user
from tests.features.tools import functions
from tests.tiny import SHARED, needs_shared, tiny_model, tiny_tokenizer


def schema(name, *arguments):
    return [{"name": name, "parameters": {"properties": {argument: {} for argument in arguments}}}]


CALL = {"role": "assistant", "tool_calls": [{"name": "weather", "arguments": {"city": "Hue"}}]}
SUM = {"messages": [user("12*30+5?"), *with_calls("So <<12*30=360>>and <<360+5=365>>365")]}
ROWS = [
    SUM | {"tools": schema("calculator", "expression")},
    {
        "messages": [user("Sky?"), CALL, {"role": "tool", "content": '{"sky": "clear"}'}, assistant("Clear.")],
        "tools": schema("weather", "city", "days"),
    },
    {"messages": [user("Hi"), assistant("Hello.")]},
]
WEATHER = "tests.features.tools.functions:weather"
NOTED = [
    {"question": "Half of 48?", "answer": "It is <<48/2=24>>24.\n#### 24"},
    {"question": "One?", "answer": "#### 1"},
]
QUIET = ["--disable_tqdm", "true", "--activation_checkpointing", "false", "--save_strategy", "no"]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write(tmp_path_factory.mktemp("data") / "rows.jsonl", ROWS)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, data):
    # With the rows' own words as tokens, a call is a third as long.
    base, known = str(tmp_path_factory.mktemp("base")), tiny_tokenizer()
    texts = [known.decode(row["input_ids"]) for row in prepared(list(read_dataset(data)), known)[0]]
    tokenizer = known.train_new_from_iterator(texts, 500, show_progress=False)
    tiny_model(tokenizer=tokenizer, hidden_size=64, head_dim=16).save_pretrained(base)
    tokenizer.save_pretrained(base)
    output = str(tmp_path_factory.mktemp("trained"))
    steps = ["--max_steps", "70", "--learning_rate", "8e-3", "--logging_steps", "70"]
    assert not main(
        ["sft", "--model_name_or_path", base, "--dataset_name", data, "--output_dir", output, *steps, *QUIET]
    )
    functions.RAN.clear()
    return output


def test_from_python(folder):
    model, tokenizer = load_model(folder)
    turns = generate_with_tools(model, tokenizer, "12*30+5?", max_new_tokens=50)
    assert [turn["content"] for turn in turns] == ["So", "360", "and", "365", "365"]
    turns = generate_with_tools(model, tokenizer, [user("Sky?")], [functions.weather], max_new_tokens=50)
    assert [turn["content"] for turn in turns] == ["", '{"sky": "clear"}', "Clear."]
    turns = generate_with_tools(model, tokenizer, "12*30+5?", max_tool_calls=1, max_new_tokens=50)
    assert "limit of 1 calls" in turns[3]["content"]


def test_chat_remembers_the_calculator_and_runs_another_tool_only_if_it_is_registered(
    folder, monkeypatch, capsys, caplog
):
    def chat(line, *flags):
        caplog.clear()
        monkeypatch.setattr("sys.stdin", io.StringIO(line))
        assert not main(["chat", folder, "--max_new_tokens", "50", *flags])
        return capsys.readouterr().out

    assert chat("12*30+5?") == "So\nand\n365\n"
    assert 'calculator({"expression": "12*30"}) -> 360' in caplog.text and "not registered: 'weather'" in caplog.text
    functions.RAN.clear()
    assert chat("Sky?", "--tools", WEATHER) == "Clear.\n" and functions.RAN == ["Hue"]
    chat("12*30+5?", "--tools", "none")
    assert "->" not in caplog.text


def test_eval_lets_the_model_make_the_calls_that_it_can(folder, data, tmp_path, capsys):
    output = tmp_path / "rows.jsonl"
    functions.RAN.clear()
    assert not main(["eval", folder, "--data", data, "--skip_base", "--json", "--output", str(output)])
    metrics = json.loads(capsys.readouterr().out)["metrics"]
    assert (metrics["exact_match"]["value"], metrics["tool_calls"]["value"], metrics["tool_errors"]["value"]) == (
        1,
        2,
        0,
    )
    assert [len(row.get("tool_turns", ())) for row in read(output)] == [5, 0, 0] and not functions.RAN
    flags = ["--tools", "calculator", WEATHER, "--limit", "2"]
    assert not main(["eval", folder, "--data", data, "--skip_base", "--output", str(output), *flags])
    assert [row["completion"] for row in read(output)] == ["365", "Clear."] and functions.RAN == ["Hue"]


def test_gsm8k_offers_the_calculator_to_a_model_that_knows_it_and_mining_keeps_the_calls(folder, tmp_path):
    model, tokenizer = load_model(folder)
    files = {"test_data": write(tmp_path / "a.jsonl", [{"question": "12*30+5?", "answer": "#### 365"}])}
    metrics = evaluate(model, tokenizer, get_task("gsm8k", **files), samples=2, temperature=0.05).metrics
    assert (metrics["accuracy"]["value"], metrics["tool_calls"]["value"]) == (1, 2)
    without = evaluate(model, tokenizer, get_task("gsm8k", calculator=False, **files), max_new_tokens=4)
    assert "tool_calls" not in without.metrics
    task = get_task("gsm8k", data=files["test_data"], test_data=write(tmp_path / "b.jsonl", NOTED))
    mine(model, tokenizer, task, tmp_path / "mined.jsonl", model_id="a", format="sft", samples=2, temperature=0.05)
    (row,) = read(tmp_path / "mined.jsonl")
    assert [turn["content"] for turn in row["completion"]] == ["So", "360", "and", "365", "365"] and row["tools"]
    rows = get_task("gsm8k", test_data=str(tmp_path / "b.jsonl"), calculator=True).rows("test")
    assert [turn["content"] for turn in rows[0]["completion"]] == ["It is", "24", "24.\n#### 24"]


def test_the_tool_calls_task_grades_the_first_call_and_runs_nothing(folder, data, capsys, caplog):
    functions.RAN.clear()
    assert not main(["eval", folder, "--task", "tool_calls", "--data", data, "--json"])
    assert "1 make no call" in caplog.text and not functions.RAN
    assert json.loads(capsys.readouterr().out)["metrics"]["same_arguments"]["value"] == 1
    calls = ['"weather", "arguments": {"city": "Hue"}', '"weather", "arguments": {}', '"f"', '"g"', "1 1"]
    completions = [*(f'<tool_call>{{"name": {call}}}</tool_call>' for call in calls), "weather", [CALL]]
    columns = {"tools": schema("weather", "city") + schema("f"), "calls": CALL["tool_calls"]}
    assert get_task("tool_calls").metrics(completions, **{name: [value] * 7 for name, value in columns.items()}) == {
        "right_tool": [1, 1, 0, 0, 0, 0, 1],
        "valid_call": [1, 1, 1, 0, 0, 0, 1],
        "same_arguments": [1, 0, 0, 0, 0, 0, 1],
    }


@needs_shared
@pytest.mark.parametrize("name", ["sharegpt_glaive_toolcall_en.json", "openai_toolcalls_stock.jsonl"])
def test_published_conversations_give_their_own_calls_full_marks(name):
    task = get_task("tool_calls", data=str(SHARED / "instruct" / name), test_size=20)
    rows = task.rows("test")
    assert sum(task.reward(rows["completion"], tools=rows["tools"], calls=rows["calls"])) == 20
    assert not set(map(task.identity, rows)) & set(map(task.identity, task.rows("train")))


def test_multiplication():
    assert [spelled_out(number) for number in (1000, 2013, 9840, 4507, 7061)] == [
        *("one thousand", "two thousand thirteen", "nine thousand eight hundred forty"),
        *("four thousand five hundred seven", "seven thousand sixty-one"),
    ]
    task = get_task("multiplication", train_size=2, test_size=4)
    rows, plain = task.rows("test"), get_task("multiplication", test_size=4, calculator=False).rows("test")
    assert list(rows["prompt"]) == list(plain["prompt"]) and "tools" not in plain.column_names
    assert [row["completion"][1]["content"] for row in rows] == list(plain["answer"])
    metrics = task.metrics([rows[0]["answer"], "1"], **rows[:2])
    assert metrics == {"accuracy": [1, 0], "accuracy_digits": [1, None], "accuracy_spelled": [None, 0]}


def test_easy_products_and_direct_solutions_are_mixed_in_independently():
    rows = get_task("multiplication", train_size=400, easy_share=0.25, call_share=0.5).rows("train")
    kinds = Counter((row["expression"].split("*")[1] in ("1", "10"), len(row["completion"]) > 1) for row in rows)
    assert kinds[True, True] + kinds[True, False] == 100 and not any(rows["spelled"])
    assert 35 < kinds[True, True] < 65 and 125 < kinds[False, True] < 175
    for options in ({"easy_share": 2}, {"call_share": "half"}, {"call_share": 0.5, "calculator": False}):
        with pytest.raises(MorphError, match="_share`"):
            get_task("multiplication", **options)


def test_dynamic_sampling_keeps_tool_results_out_of_the_loss_and_calls_are_priced(folder, tmp_path):
    settings = {"per_device_train_batch_size": 2, "num_generations": 2, "max_completion_length": 300, "top_k": 1}
    rows = Dataset.from_list([{"prompt": [user("12*30+5?")], "tools": as_tools(ROWS[0]["tools"])}])
    args = MorphGRPOConfig(str(tmp_path), dynamic_sampling=True, max_steps=1, save_strategy="no", **settings)
    trainer = MorphGRPOTrainer(folder, tool_call_penalty, args, rows, tools=[calculator])
    trainer.train()
    batch, logs = trainer._buffered_inputs[0], trainer.state.log_history[0]
    untrained = trainer.processing_class.decode(batch["completion_ids"][0][batch["tool_mask"][0] == 0])
    assert untrained == "".join(f"\n<|im_start|>tool\n{n}<|im_end|>\n<|im_start|>assistant\n" for n in (360, 365))
    assert (logs["reward"], logs["sampling/prompts"]) == (-0.5, 3)


def test_grpo_runs_trls_loop_under_a_template_that_knows_no_tools(folder, tmp_path):
    seen = []

    def reward(completions, **_):
        seen.extend(completions)
        return [0.0, 1.0]

    settings = {"per_device_train_batch_size": 2, "num_generations": 2, "max_completion_length": 300, "top_k": 1}
    rows = Dataset.from_list([{"prompt": [user("12*30+5?")], "tools": as_tools(ROWS[0]["tools"])}])
    entropies = []
    for fast_path in (True, False):
        args = MorphGRPOConfig(str(tmp_path), fast_path=fast_path, max_steps=1, save_strategy="no", **settings)
        trainer = MorphGRPOTrainer(folder, reward, args, rows, tools=[calculator])
        trainer.train()
        batch = trainer._buffered_inputs[0]
        entropies.append(trainer.state.log_history[0]["entropy"])
        untrained = trainer.processing_class.decode(batch["completion_ids"][0][batch["tool_mask"][0] == 0])
        assert untrained == "".join(f"\n<|im_start|>tool\n{n}<|im_end|>\n<|im_start|>assistant\n" for n in (360, 365))
    assert [[turn["content"] for turn in turns] for turns in seen] == [["So", "360", "and", "365", "365"]] * 4
    assert entropies[0] == pytest.approx(entropies[1], abs=1e-5)


def test_grpo_from_the_command_line_saves_a_model_that_still_calls(folder, tmp_path):
    rows = [{"prompt": [user("Sky?")], "tools": ROWS[1]["tools"], "answer": "1"}]
    flags = ["--dataset_name", write(tmp_path / "a.jsonl", rows), "--output_dir", str(tmp_path / "out"), *QUIET]
    flags += [
        "--per_device_train_batch_size",
        "2",
        "--num_generations",
        "2",
        "--top_k",
        "1",
        "--max_completion_length",
        "80",
        "--max_steps",
        "1",
    ]
    functions.RAN.clear()
    assert not main(["grpo", "--model_name_or_path", folder, "--tools", WEATHER, *flags])
    assert functions.RAN == ["Hue"] * 5  # the check's two samples and its greedy one, then the step's two
    assert generate_with_tools(*load_model(tmp_path / "out"), "12*30+5?")[-1]["content"] == "365"


def test_tool_use_by_name_makes_calls_of_notes_and_gives_a_plain_adapter(tiny_dir, tmp_path, caplog):
    file, output = write(tmp_path / "a.jsonl", NOTED), tmp_path / "out"
    flags = ["--dataset_name", file, "--output_dir", str(output), "--max_steps", "1", *QUIET]
    assert not main(["sft", "--model_name_or_path", tiny_dir, "--components", "tool_use", *flags])
    assert "1 notes became calculator calls, in 1 rows" in caplog.text
    assert json.loads((output / "adapter_config.json").read_text())["peft_type"] == "LORA"
    assert list(trained_tools(load_tokenizer(output))) == ["calculator"]
    assert list(MorphConfig(components=["tool_use", "mod"]).components) == ["mod"]


@pytest.mark.parametrize("settings", [{}, {"dataset_streaming": True}, {"components": "all"}])
def test_notes_in_a_conversation_become_calls_only_by_name(tiny_dir, tmp_path, settings):
    rows = [{"messages": [user("<<1+1=2>>?"), assistant("It is <<1+1=2>>2")]}, *ROWS[1:]]
    given = {"model_name_or_path": tiny_dir, "dataset_name": write(tmp_path / "a.jsonl", rows), "max_steps": 1}
    stage = parse_stage("sft", given | {"components": "tool_use"} | settings)
    first, weather, plain = gather_inputs(stage, tiny_tokenizer(), {}).train
    said = ["It is <<1+1=2>>2"] if "components" in settings else ["It is", "2", "2"]
    assert [turn["content"] for turn in first["messages"]] == ["<<1+1=2>>?", *said]
    assert "weather" in weather["tools"] and len(weather["messages"]) == 4 and not plain["tools"]


def test_a_result_stays_in_the_prompt_unless_the_model_can_get_it_again():
    turns = as_messages(ROWS[1]["messages"][:3] + SUM["messages"][1:5], "user")
    question = {"prompt": turns, "tools": ROWS[0]["tools"] + ROWS[1]["tools"]}
    assert strip_tool_turns(question, Toolbox())["prompt"] == turns[:3]
    assert strip_tool_turns(question, Toolbox(["calculator", WEATHER]))["prompt"] == turns[:1]


def test_a_mined_pair_has_no_result_in_its_answers():
    asked, *good = SUM["messages"]
    bad = with_calls("So <<12*30=360>>and <<360-5=355>>355")
    pair = first_differing_turn({"prompt": [asked], "chosen": good, "rejected": bad})
    assert pair == {"prompt": [asked, *good[:2]], "chosen": [good[2]], "rejected": [bad[2]]}


def test_what_grpo_runs_when_no_function_is_named(tiny_dir, data, tmp_path):
    def inputs(rows, tokenizer=None, inherited=None, **settings):
        prompts = [{"prompt": row["messages"][:1], "tools": row.get("tools"), "answer": "1"} for row in rows]
        given = {"model_name_or_path": tiny_dir, "dataset_name": write(tmp_path / "a.jsonl", prompts)}
        return gather_inputs(parse_stage("grpo", given | settings), tokenizer or tiny_tokenizer(), inherited or {})

    mixed = inputs(ROWS)
    assert [tool.__name__ for tool in mixed.tools] == ["calculator"] and "not register: 'weather'" in mixed.report
    assert mixed.train[2]["tools"] == "[]"
    with pytest.raises(MorphError, match="no function to run"):
        inputs(ROWS[1:], components="tool_use")
    scratchpad = MorphConfig(components=["scratchpad"]).components
    assert not inputs(ROWS, inherited=scratchpad).tools
    with pytest.raises(MorphError, match="beside scratchpad"):
        inputs(ROWS, inherited=scratchpad, tools="calculator")
    llama = published("llama3_2", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>")
    inputs(ROWS, llama, task="tool_calls", dataset_name=data)
    turn = llama.parse_response('{"name": "weather", "parameters": {"city": "Hue"}}<|eot_id|>', prefix="")
    assert turn["tool_calls"][0]["function"] == CALL["tool_calls"][0]


def test_a_result_inside_a_pairs_answer_is_reported():
    pair = {"prompt": SUM["messages"][:1], "chosen": SUM["messages"][1:], "rejected": [assistant("1")]}
    assert prepared([pair], tiny_tokenizer(), "dpo")[1].warnings["scored_result"] == 1


@pytest.mark.parametrize(
    "command, message",
    [
        ("eval {model} --task multiplication --tools " + WEATHER, "none has 'weather'"),
        ("eval {model} --task tool_calls --data {data} --tools calculator", "runs none"),
        ("eval {model} --task multiplication --max_tool_calls 0", "max_tool_calls must be"),
        ("chat {model} --tools tests.features.tools.functions:undocumented", "needs type hints"),
        (
            "sft --model_name_or_path {model} --dataset_name {data} --tools calculator --output_dir {out}",
            "that GRPO runs",
        ),
    ],
)
def test_mistakes_are_found_before_the_weights_load(tiny_dir, data, tmp_path, capsys, monkeypatch, command, message):
    monkeypatch.setattr("transformers.AutoModelForCausalLM.from_pretrained", None)
    assert main(command.format(model=tiny_dir, data=data, out=tmp_path).split())
    assert message in capsys.readouterr().err


def test_a_newer_record_of_tools_is_refused():
    tokenizer = tiny_tokenizer()
    tokenizer.init_kwargs["morph_tools"] = {"format_version": 2}
    with pytest.raises(MorphError, match="Upgrade"):
        trained_tools(tokenizer)
