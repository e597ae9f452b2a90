from stepfold.base.lru import LRU


def test_the_least_recently_used_go_first_by_count_and_by_size():
    table = LRU(3, 10)
    for key in "abc":
        table.put(key, key.upper(), 3)
    assert table.get("a") == "A"
    table.put("d", "D")
    assert table.values() == ["C", "A", "D"]
    table.put("e", "E", 9)
    assert (table.values(), table.size) == (["D", "E"], 9)
    table.put("f", "F", 1, limit=5)
    assert table.items() == [("f", "F")]
