"""The code interpreter, through E2B's own SDK."""

import e2b
import e2b_code_interpreter
import pytest

pytestmark = pytest.mark.slow


@pytest.fixture
def notebook(box):
    return e2b_code_interpreter.Sandbox.connect(box.sandbox_id)


def test_a_cell_gives_its_output_results_and_error(notebook):
    run = notebook.run_code
    cell = run("import os, sys; print('é\\u2028'); print(2, file=sys.stderr); os.getcwd()")
    assert (cell.logs.stdout, cell.logs.stderr) == (["é\u2028\n"], ["2\n"])
    assert (cell.text, cell.execution_count, cell.error) == ("/home/user", 1, None)
    assert run("os.environ['HOME'] + os.environ['A']", envs={"A": "/a"}).text == "/home/user/a"
    (shown,) = run("display({'text/html': 'x' * 5_000_000, 'a/b': 'c'}, raw=True)").results
    assert (len(shown.html), shown.extra, shown.is_main_result) == (5_000_000, {"a/b": "c"}, False)
    error = run("os.environ['A']").error
    assert (error.name, error.value, "<cell" in error.traceback) == ("KeyError", "'A'", True)
    assert run("await 6 * 7", language="js").text == "42"

    with pytest.raises(e2b.TimeoutException):
        run("kept = 1\nwhile True: pass", timeout=2)
    assert run("kept").text == "1"
    with pytest.raises(e2b.SandboxException, match="'python' or 'javascript'"):
        run("1", language="r")


def test_contexts_are_apart_and_can_be_restarted_and_removed(notebook):
    notebook.files.make_dir("d")
    run, context = notebook.run_code, notebook.create_code_context(cwd="d")
    assert notebook.list_code_contexts()[-1] == context
    assert run("import os; os.getcwd()", context=context).text == "/home/user/d"
    assert run("os").error.name == "NameError"
    notebook.restart_code_context(context)
    assert run("os", context=context).error.name == "NameError"
    notebook.remove_code_context(context)
    assert [each.language for each in notebook.list_code_contexts()] == ["python", "javascript"]
    with pytest.raises(e2b.NotFoundException):
        run("1", context=context)
