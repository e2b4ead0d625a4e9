import random

from xpujax.ci import disable_list, summary
from xpujax.ci.names import name_of


def test_any_id_survives_a_summary_a_monitor_and_a_disable_list():
    rng = random.Random(0)
    pieces = [
        *"-%#()[] \t\r\n\\:/aé中+\x1b\u2028",
        "%2D",
        "%25",
        "\udcff",
        "Summary Failed Tests...",
        "EXCODE=",
    ]
    ids = {"".join(rng.choices(pieces, k=rng.randint(1, 6))) for _ in range(2000)}
    names = sorted(map(name_of, ids))
    lines = summary.failed_block(ids, were_rerun=False)
    assert summary.read_failures(lines) == [ids]
    assert [line.split("-")[1].split("(")[0].strip() for line in lines[3:]] == names
    assert disable_list.parse("\n".join(names)).keys() == ids
    assert not any("EXCODE=" in name for name in names)
