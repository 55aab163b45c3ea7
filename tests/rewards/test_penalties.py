from morph_trl.rewards import tool_call_penalty, truncation_penalty

CALL = {"type": "function", "function": {"name": "calculator", "arguments": {"expression": "1+1"}}}


def test_each_call_of_each_turn_costs_the_same():
    answer, result = {"role": "assistant", "content": "2"}, {"role": "tool", "content": "2"}
    calls = [{"role": "assistant", "tool_calls": [CALL] * count} for count in (1, 2)]
    completions = ["2", [answer], [calls[0], result, answer], [calls[1], result, result, calls[0]]]
    assert tool_call_penalty(completions) == [0, 0, -0.25, -0.75]


def test_only_a_completion_that_was_cut_off_is_penalized():
    assert truncation_penalty(["2", "2 and"], finished=[True, False], answer=["2", "2"]) == [0, -0.25]
