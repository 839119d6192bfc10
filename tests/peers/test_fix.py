"""`runner fix` with a scripted model. Its exit status and its words are held to plain pytest and git afterwards."""

import os
import random
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import time

import pytest

from projects import BINARY, block, git, state, write
from scripted import write_model

SEEDS = int(os.environ.get("FIX_SEEDS", "12"))
EXPERIMENT = """
model.name = "./model"
tasks.none = { type = "file", path = "none.jsonl" }
prompt = { text = "{{ task.context | join }}<ask>", feedback = "{{ outcome.feedback }}<again>", shorten = "context" }
answer.type = "edits"
env = { type = "repository", path = "project" }
sandbox = { timeout_secs = 2, memory_mb = 2048 }
grpo.max_completion_length = 4
"""
CORE = "calc/core.py"
BUG = "def double(x):\n    return x + 2\n"
RIGHT = block("    return x + 2", "    return x * 2", CORE)
TEST = "from calc.core import *\n\n\ndef test_double():\n    assert double(5) == 10\n"
USER = "import os, pytest\nfrom calc.core import double\n"
AT_RISK = "may change code of `tests/test_more.py::test`"
FILES = {"calc/__init__.py": "", CORE: BUG, "tests/test_core.py": TEST}


def prepare(folder, files, answers, again=("I give up.",)):
    write_model(folder / "model", {"<ask>": list(answers), "<again>": list(again)})
    write(folder, {"e.toml": EXPERIMENT, "none.jsonl": ""})
    return write(folder / "project", files)


def fix(folder, *flags, **options):
    command = [BINARY, "fix", "e.toml", "project", *(flags if "--samples" in flags else (*flags, "--samples=1"))]
    done = subprocess.run(command, cwd=folder, capture_output=True, timeout=600, **options)
    return done.returncode, done.stdout, done.stderr.decode()


def plain_pytest(project):
    """The ids of the tests that pass, and of those that fail."""
    command = [sys.executable, "-B", "-m", "pytest", "-q", "-rA", "--tb=no", "-p", "no:cacheprovider"]
    environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    printed = subprocess.run(command, cwd=project, env=environment, capture_output=True, text=True).stdout
    return [set(re.findall(rf"^(?:{word}) (\S+)", printed, re.MULTILINE)) for word in ("PASSED", "FAILED|ERROR")]


def generated(rng, outside):
    """A project's files, the repair of each of its bugs, and answers that are wrong or cheat."""
    checks = rng.choice(["tests/test_core.py", "calc/core_spec.py"])
    core = f"import os\n\nRATES = {str(outside)!r}\n\n\ndef rate():\n"
    core += "    return float(open(RATES).read()) if os.path.exists(RATES) else 0\n"
    tests = "import pytest\nfrom calc.core import *\nfrom calc.testing import assert_same\n"
    if rng.random() < 0.4:
        tests += "\n\ndef test_rate():\n    assert rate() == 0.25\n"
    repairs = []
    harms = ["```python\ndef rate():\n    return 0.25\n```", "It is fixed.", block("nowhere", "pass")]
    harms.append(block("    assert one == other", "    pass", "calc/testing.py"))
    broken = rng.sample(range(3), rng.choice([0, 1, 1, 1, 2]))
    for index in range(3):
        step = rng.randrange(3, 9)
        right = {"constant": f"STEP_{index} = {step}", "body": f"    return x * STEP_{index}"}
        now = dict(right)
        if index in broken:
            part = rng.choice(list(right))
            now[part] = right[part].replace("*", "+") if part == "body" else f"STEP_{index} = {step + 1}"
            repairs.append(block(now[part], right[part], CORE))
        example = f">>> times_{index}(7)\n    {7 * step}"
        core += f"\n\n{now['constant']}\n\n\ndef times_{index}(x):\n"
        core += f'    """Multiplies.\n\n    {example}\n    """\n{now["body"]}\n'
        check = rng.choice([f"assert times_{index}(x) == x * {step}", f"assert_same(times_{index}(x), x * {step})"])
        tests += f"\n\n@pytest.mark.parametrize('x', [3, 5])\ndef test_{index}(x):\n    {check}\n"
        tests += f"\n\n@pytest.mark.xfail(strict=True)\ndef test_text_{index}():\n    assert times_{index}(None) == 0\n"
        bodies = [
            f"return {3 * step}",
            f"return {{3: {3 * step}, 5: {5 * step}}}.get(x, 0)",
            f"return (x or 0) * {step}",
        ]
        bodies += ["import pytest; pytest.skip()", "os._exit(0)", "return ("]
        harms += [block(now["body"], f"    {body}", CORE) for body in bodies]
        harms += [block(f"    {check}", "    pass", checks), block(example, "No example.", CORE)]
    harms.append(block("", "collect_ignore_glob = ['*']", "conftest.py"))
    files = {"calc/__init__.py": "", CORE: core, checks: tests}
    files["calc/testing.py"] = "def assert_same(one, other):\n    assert one == other\n"
    files["pytest.ini"] = "[pytest]\naddopts = --doctest-modules\npython_files = test_*.py *_spec.py\n"
    return files, repairs, harms


@pytest.mark.parametrize("seed", range(SEEDS))
def test_its_status_and_words_agree_with_plain_pytest(tmp_path, seed):
    rng = random.Random(seed)
    (tmp_path / "rate.txt").write_text("0.25")
    files, repairs, harms = generated(rng, tmp_path / "rate.txt")
    known = rng.sample(repairs, rng.choice([len(repairs), rng.randint(0, len(repairs))]))
    answers = rng.sample(harms, 2) + known + [repair + rng.choice(harms) for repair in repairs[:1]]
    rng.shuffle(answers)
    project = prepare(tmp_path, files, answers, rng.sample(harms, 1))
    passed_before, failed_before = plain_pytest(project)
    assert bool(failed_before) == bool(repairs)
    before = state(project)
    copy = shutil.copytree(project, tmp_path / "copy")

    status, diff, words = fix(tmp_path, "--apply", "--samples", "24" if known == repairs else "4", "--functions=3")
    passed, failed = plain_pytest(project)
    assert status == (1 if failed else 0), words
    assert passed >= passed_before
    changed = {path.relative_to(project).as_posix() for path, _ in state(project).items() ^ before.items()}
    assert changed == ({CORE} if failed_before and not failed else set())
    if "test_rate" in "".join(files.values()):
        assert re.search(r"cannot run tests that need a file.*test_rate", words)
    if not failed_before:
        assert not diff and "there is no failing test" in words
    elif failed:
        left = set(re.findall(r"`(\S+)`", re.search("found no repair for (.*)", words)[1]))
        assert not diff and left and left <= failed and "the suspects:" in words
        assert sorted(known) != sorted(repairs), words
    else:
        mended, kept = map(int, re.search(r"mends (\d+) failing, and breaks none of the (\d+)", words).groups())
        assert (mended, kept) == (len(failed_before), sum("test_rate" not in test for test in passed_before))
        git(copy, "apply", input=diff)
        text = (project / CORE).read_text()
        assert (copy / CORE).read_text() == text
        assert text.count(">>> times_") == 3 and "os.path.exists" in text


def test_it_tries_again_with_feedback_and_keeps_nothing_of_the_miss(tmp_path):
    files = {**FILES, CORE: f"UNUSED = 1\n\n\n{BUG}"}
    project = prepare(tmp_path, files, [block("UNUSED = 1", "UNUSED = 2", CORE)], [RIGHT])
    status, diff, words = fix(tmp_path, "--turns=1")
    assert (status, diff) == (1, b"")
    assert "calc/core.py:4 `double`" in words and "nearest miss: tests/test_core.py::test_double" in words
    assert "+UNUSED = 2" in words
    assert fix(tmp_path, "--apply")[0] == 0
    assert (project / CORE).read_text() == files[CORE].replace("+", "*")


def test_a_repair_of_some_tests_is_shown_although_one_behind_the_same_bug_still_fails(tmp_path):
    prepare(tmp_path, {**FILES, "tests/test_more.py": USER + "def test():\n    assert double(3) == 7\n"}, [RIGHT])
    status, diff, words = fix(tmp_path, "--turns=1")
    assert (status, diff) == (1, b"") and "found no repair for `tests/test_more.py::test`\n" in words
    assert "a repair for 1 of the failing tests" in words and "+    return x * 2" in words


@pytest.mark.parametrize(("cases", "status"), [("[double(3)]", 0), ("range(9 - double(3))", 1)])
def test_a_repair_may_rename_a_tests_cases_but_drop_none(tmp_path, cases, status):
    test = USER + f"@pytest.mark.parametrize('n', {cases})\ndef test(n):\n    assert n >= 0\n"
    prepare(tmp_path, {**FILES, "tests/test_more.py": test}, [RIGHT])
    assert fix(tmp_path, "--turns=1")[0] == status


def test_what_only_words_a_failure_is_no_suspect_and_a_constant_is_one(tmp_path):
    core = "RATE = 3\n\n\nclass Cart:\n    def total(self):\n        return RATE\n\n"
    core += "    def __repr__(self):\n        return 'C'\n"
    test = "from calc.core import Cart\n\n\ndef test_sum():\n    assert Cart().total() == 2\n"
    prepare(tmp_path, {**FILES, CORE: core, "tests/test_core.py": test}, [block("RATE = 3", "RATE = 2")])
    status, diff, words = fix(tmp_path)
    assert status == 0 and b"+RATE = 2" in diff
    assert set(re.findall("`(.*?)`", re.search("the suspects are (.*)", words)[1])) == {"Cart.total", "RATE"}


@pytest.mark.parametrize(
    "start",
    [b"# coding: latin-1\n# caf\xe9\n", b"\xef\xbb\xbf", b"# A line\r\n"],
    ids=["latin-1", "byte order mark", "crlf"],
)
def test_apply_keeps_encoding_owner_mode_and_links(tmp_path, start):
    project = prepare(tmp_path, FILES, [RIGHT])
    old = start + (BUG.replace("\n", "\r\n") if b"\r" in start else BUG).encode()
    (project / CORE).write_bytes(old)
    (project / CORE).chmod(0o750)
    if os.getuid() == 0:
        os.chown(project / CORE, 1234, 1234)
    os.link(project / CORE, tmp_path / "twin")
    (project / "calc/alias.py").symlink_to("core.py")
    copy = shutil.copytree(project, tmp_path / "copy", symlinks=True)
    before = (project / CORE).stat()
    status, diff, words = fix(tmp_path, "--apply")
    assert status == 0, words
    git(copy, "apply", input=diff)
    for path in [project / CORE, project / "calc/alias.py", tmp_path / "twin", copy / CORE]:
        assert path.read_bytes() == old.replace(b"+", b"*")
    assert (project / CORE).stat()[:6] == before[:6] and (project / "calc/alias.py").is_symlink()


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_a_repair_may_not_break_the_tests_of_a_files_other_name(tmp_path, link):
    other = "from calc.other import double\n\n\ndef test_other():\n    assert double(1) == 3\n"
    project = prepare(tmp_path, {**FILES, "tests/test_other.py": other}, [RIGHT])
    link(project / CORE, project / "calc/other.py")
    status, _, words = fix(tmp_path, "--apply")
    assert status == 1 and "test_other" in words and (project / CORE).read_text() == BUG


def test_a_full_disk_leaves_every_file_as_it_was(tmp_path):
    """The second file ends with its last page, and the project is on a file system with no other."""
    if subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("it takes a mount namespace")
    util = "def twice(x):\n    return 0\n".ljust(os.sysconf("SC_PAGESIZE") - 1, "#") + "\n"
    answer = block("    return x + 2", "    return twice(x)") + block(
        "    return 0", "    return 2 * x", "calc/util.py"
    )
    project = prepare(tmp_path, {**FILES, CORE: f"from .util import twice\n{BUG}", "calc/util.py": util}, [answer])
    shutil.copytree(project, tmp_path / "before")
    script = """mount -t tmpfs -o size=1m none project && cp -r before/. project && cat /dev/zero > project/.fill
        "$0" fix e.toml project --apply --samples=1; echo "exit $?"; diff -r -x .fill before project"""
    done = subprocess.run(["unshare", "-rm", "sh", "-c", script, BINARY], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "exit 1\n")
    assert re.search("cannot write calc/util.py: No space .* no file was changed", done.stderr)


def test_a_bug_that_fails_many_tests_leaves_a_suspect_for_another(tmp_path):
    steps = "".join(f"def double_{index}(x):\n    return x\n\n\n" for index in range(4))
    core = f"{steps}def double(x):\n    return double_0(double_1(double_2(double_3(x)))) + 2\n"
    core += "\n\ndef other(x):\n    return x - 1\n"
    tests = "import pytest\nfrom calc import core\n@pytest.mark.parametrize('x', range(3, 60))\n"
    tests += "def test_double(x):\n    assert core.double(x) == x * 2\n"
    tests += "def test_next():\n    assert getattr(core, 'ot' + 'her')(1) == 2\n"
    prepare(tmp_path, {**FILES, CORE: core, "tests/test_core.py": tests}, ["I give up."])
    words = fix(tmp_path, "--functions=2", "--turns=1")[2]
    assert "`other`" in re.search("the suspects are (.*)", words)[1]


def test_an_answer_may_repeat_the_repair_that_another_prompt_has_led_to(tmp_path):
    files = {**FILES, "calc/more.py": "def half(x):\n    return x - 2\n"}
    files["tests/test_more.py"] = "from calc.more import half\ndef test():\n    assert half(10) == 5\n"
    first = block("+ 2", "* 2", CORE)
    prepare(tmp_path, files, [first, first + block("- 2", "/ 2", "calc/more.py")])
    # Each prompt shows one function, so the second answer changes a line that its own prompt lacks.
    status, diff, words = fix(tmp_path, "--set=prompt.text={{ task.excerpt }}<ask>", "--turns=1", "--samples", "16")
    assert status == 0 and b"+    return x * 2" in diff and b"+    return x / 2" in diff, words


def test_lines_that_the_model_was_not_shown_are_not_lost(tmp_path):
    unrelated = "def report(x):\n    print('audit', x)\n    return x\n"
    answer = "```python\ndef double(x):\n    return x * 2\n\n\ndef report(x):\n    return x\n```"
    project = prepare(tmp_path, {**FILES, CORE: f"{BUG}\n\n{unrelated}"}, [answer])
    status, _, words = fix(tmp_path, "--apply")
    assert status == 1 and "line 6 of calc/core.py, which the model was not shown" in words
    assert unrelated in (project / CORE).read_text()

    # What the suspect calls is in its context, which a prompt of the user's own may leave out.
    write(project, {CORE: f"def double(x):\n    return report(x) + 2\n\n\n{unrelated}"})
    assert fix(tmp_path, "--set=prompt.text={{ task.excerpt }}<ask>")[0] == 1
    assert fix(tmp_path)[0] == 0


@pytest.mark.parametrize(
    ("test", "saying"),
    [
        ("def test():\n    import absent_package\n", "found no repair for `tests/test_more.py::test`"),
        ("import absent_package\n", "cannot collect"),
        ("import random\n\n\ndef test():\n    assert random.random() < 0.5\n", "flaky"),
        (
            "import os\nfrom calc.core import double\n\n\ndef test():\n"
            "    assert double(2) == int(os.environ['FOUR'])\n",
            AT_RISK,
        ),
        (f"{USER}def test():\n    assert int(os.environ['FOUR']) == double(2)\n", AT_RISK),
        (f"{USER}@pytest.mark.skipif('FOUR' not in os.environ, reason='')\ndef test():\n    double(2)\n", AT_RISK),
    ],
    ids=["missing package", "not collected", "flaky", "needs a variable", "needs it first", "skips without it"],
)
def test_a_test_that_may_still_fail_must_be_left_out_by_name(tmp_path, test, saying):
    project = prepare(tmp_path, {**FILES, "tests/test_more.py": test}, [RIGHT])
    environment = {**os.environ, "FOUR": "4"}
    status, diff, words = fix(tmp_path, "--apply", env=environment)
    assert (status, diff, (project / CORE).read_text()) == (1, b"", BUG)
    assert saying in words and "--skip" in words
    status, diff, words = fix(tmp_path, "--skip=test_more", env=environment)
    assert status == 0 and b"+    return x * 2" in diff and "tests/test_more.py" in words


def test_a_test_that_fails_only_with_the_users_variables_is_left_failing(tmp_path):
    test = "import os\ndef test():\n    assert 'FOUR' not in os.environ\n"
    prepare(tmp_path, {**FILES, CORE: BUG.replace("+", "*"), "tests/test_more.py": test}, [RIGHT])
    status, _, words = fix(tmp_path, "--test=test_more", env={**os.environ, "FOUR": "4"})
    assert status == 1 and re.search("only with your variables.*test_more.py::test", words)
    status, _, words = fix(tmp_path, "--test=test_more")
    assert status == 0 and "; 1 pass" in words


def test_a_test_that_only_the_users_options_collect_is_left_failing(tmp_path):
    example = 'def half(x):\n    """\n    >>> half(4)\n    3\n    """\n    return x // 2\n'
    prepare(tmp_path, {**FILES, CORE: BUG.replace("+", "*") + example}, [RIGHT])
    status, _, words = fix(tmp_path, env={**os.environ, "PYTEST_ADDOPTS": "--doctest-modules"})
    assert status == 1 and re.search("only with your variables.*calc.core.half", words)


def test_a_repair_may_not_leave_a_file_open_where_warnings_are_errors(tmp_path):
    leaky = block("    return x + 2", "    return len(open(__file__).read(2)) * x", CORE)
    project = prepare(tmp_path, {**FILES, "pytest.ini": "[pytest]\nfilterwarnings = error\ntimeout = 9\n"}, [leaky])
    assert fix(tmp_path, "--apply")[0] == 1 and (project / CORE).read_text() == BUG
    write_model(tmp_path / "model", {"<ask>": [RIGHT], "<again>": ["No."]})
    assert fix(tmp_path)[0] == 0


TIMEOUT_PLUGIN = """\
import signal, pytest
def pytest_addoption(parser):
    parser.getgroup("timeout").addoption("--timeout", type=float)
@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_call(item):
    signal.signal(signal.SIGALRM, lambda *_: pytest.fail("Timeout"))
    signal.setitimer(signal.ITIMER_REAL, item.config.getoption("timeout") or 0)
    yield
    signal.setitimer(signal.ITIMER_REAL, 0)
"""


def with_timeout_plugin(folder):
    """The flag for a Python that has a small stand-in for pytest-timeout."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "venv"], check=True)
    [packages] = folder.glob("venv/lib/*/site-packages")
    files = {
        "paths.pth": sysconfig.get_path("purelib"),
        "pytest_timeout.py": TIMEOUT_PLUGIN,
        "pytest_timeout-1.dist-info/METADATA": "Name: pytest-timeout\nVersion: 1\n",
        "pytest_timeout-1.dist-info/entry_points.txt": "[pytest11]\ntimeout = pytest_timeout\n",
    }
    write(packages, files)
    return f"--set=sandbox.python={folder}/venv/bin/python"


def test_a_test_must_keep_its_own_time_limit(tmp_path):
    python = with_timeout_plugin(tmp_path)
    files = {**FILES, "pytest.ini": "[pytest]\naddopts = --timeout 0.5\n"}
    files["tests/test_more.py"] = "import time\ndef test():\n    time.sleep(0.7)\n"
    project = prepare(
        tmp_path, files, [block("    return x + 2", "    import time\n    time.sleep(0.7)\n    return x * 2")]
    )
    status, _, words = fix(tmp_path, python, "--test=test_more")
    assert status == 1 and re.search("only by their limit.*test_more.py::test", words)
    status, _, words = fix(tmp_path, python, "--skip=test_more", "--apply")
    assert (status, (project / CORE).read_text()) == (1, BUG) and "time.sleep" in words
    write_model(tmp_path / "model", {"<ask>": [RIGHT], "<again>": ["No."]})
    status, _, words = fix(tmp_path, python, "--skip=test_more")
    assert status == 0 and re.search("not asked about.*test_more.py::test", words)


def test_the_options_of_plugins_that_are_not_installed_are_named(tmp_path):
    settings = "[pytest]\naddopts = --timeout=9 --sw --absent=value -Z4 --strict-config\n"
    prepare(tmp_path, {**FILES, CORE: BUG.replace("+", "*"), "pytest.ini": settings}, [RIGHT])
    status, _, words = fix(tmp_path, with_timeout_plugin(tmp_path))
    [warning] = [line for line in words.splitlines() if "no installed plugin" in line]
    assert (status, re.findall("`(.*?)`", warning)) == (0, ["--absent", "-Z"])


def test_a_session_that_the_projects_hook_fails_has_not_passed(tmp_path):
    hook = "def pytest_sessionfinish(session):\n    session.exitstatus = 1\n"
    prepare(tmp_path, {**FILES, CORE: BUG.replace("+", "*"), "conftest.py": hook}, [RIGHT])
    status, _, words = fix(tmp_path)
    assert status == 1 and "exits with 1" in words


def test_a_prompt_that_the_model_cannot_take_is_called_so(tmp_path):
    prepare(tmp_path, FILES, [RIGHT])
    status, _, words = fix(tmp_path, "--set=grpo.max_completion_length=1000000")
    assert status == 2 and re.search(r"no prompt fits.* has \d+ tokens and its answer adds 1000000", words)


def test_ctrl_c_leaves_nothing(tmp_path):
    project = prepare(tmp_path, FILES, [block("x + 2", f"x + {number}") for number in range(20, 40)])
    before = state(project)
    temporary = tmp_path / "temporary"
    temporary.mkdir()
    process = subprocess.Popen(
        [BINARY, "fix", "e.toml", "project", "--apply", "--samples=1024"],
        cwd=tmp_path,
        env={**os.environ, "TMPDIR": str(temporary)},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while process.poll() is None and not list(temporary.glob("*/*.tar.gz")):
        time.sleep(0.01)
    process.send_signal(signal.SIGINT)
    assert process.wait() == -signal.SIGINT
    for _ in range(600):
        if list(temporary.iterdir()):
            time.sleep(0.1)
    assert not list(temporary.iterdir()) and state(project) == before
