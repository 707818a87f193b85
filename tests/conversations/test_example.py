from support.training import load_example, run_example


def test_the_chat_model_learns_to_answer_and_to_stop(tmp_path):
    assert "A duck? -> quack<eos>\n" in run_example(load_example("chat"), "--out", tmp_path)
