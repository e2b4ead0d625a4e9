import random
import re

from xpujax.lowering.diff import diff_lines, diff_text


def test_renumbering_is_no_change():
    before = ["%0 = a", "%1 = dead", *(f"%{k} = f{k}(%{k - 1})" for k in range(2, 9))]
    after = ["%0 = a", *(f"%{k - 1} = f{k}(%{k - 2})" for k in range(2, 9))]
    assert list(diff_lines(before, after)) == [
        "@@ -1,4 +1,3 @@", " %0 = a", "-%1 = dead", " %1 = f2(%0)", " %2 = f3(%1)",
    ]  # fmt: skip
    assert diff_text("%1 = a", "%2 = a", "pass") == ""


def test_a_pass_that_only_removes_adds_nothing():
    assert [line for line in diff_lines(list("abxxxcb"), list("acb")) if line[0] in "+-"] == [
        "-b",
        *["-x"] * 3,
    ]


def test_applying_a_diff_gives_the_new_text():
    generator = random.Random(0)
    for _ in range(300):
        before, after = (generator.choices("abcdef", k=generator.randrange(30)) for _ in range(2))
        patched, position = [], 0
        for line in diff_lines(before, after):
            if line[0] == "@":
                start = int(re.match(r"@@ -(\d+)", line)[1]) - 1
                patched, position = patched + before[position:start], start
                continue
            if line[0] != "+":
                assert before[position] == line[1:]
                position += 1
            patched += [line[1:]] * (line[0] != "-")
        assert patched + before[position:] == after
