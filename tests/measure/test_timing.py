from tvm_ep.measure import timing


def test_the_speedup_is_paired_so_that_it_survives_a_change_in_the_machines_speed(monkeypatch):
    now, order = [0.0], []

    def contender(name, seconds):
        def run():
            order.append(name)
            now[0] += seconds * (1 if len(order) == 1 else 2)  # only the first call is lucky

        return run

    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(timing, "wait_for_idle_threads", lambda: None)
    contenders = {"old": contender("old", 3), "new": contender("new", 2)}
    timings = timing.compare(contenders, rounds=3, warmup=0).timings
    assert order == ["old", "new", "new", "old", "old", "new"]
    assert timings["old"].min_ms < timings["new"].min_ms
    assert timings["new"].speedup == 1.5
