import json

import pytest

from tests.support.traces import import_traces


@pytest.mark.heavy
def test_a_real_profile_agrees_with_the_profilers_own_table(torch, workspace, tmp_path):
    done = torch.run(f"""
    import json
    gputrail.stop()
    model, convolution = Reverser(), nn.Conv2d(4, 6, 3, stride=2, padding=1, groups=2)
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.profiler.schedule(wait=1, warmup=1, active=3)
    options = dict(record_shapes=True, profile_memory=True, with_flops=True, acc_events=True)
    with torch.profiler.profile(schedule=schedule, **options) as profile:
        for _ in range(5):
            with torch.profiler.record_function('say "train"'):
                train(model, 1, optimizer)
            convolution(torch.randn(2, 4, 9, 9))
            torch.bmm(torch.ones(2, 3, 4), torch.ones(2, 4, 5))
            profile.step()
    profile.export_chrome_trace({str(tmp_path / "profile.json")!r})
    print(json.dumps({{
        row.key.rstrip("*"): [row.count, row.cpu_time_total, row.self_cpu_time_total, row.flops]
        for row in profile.key_averages() if row.key != "[memory]"
    }}))
    """)
    table = json.loads(done.stdout.splitlines()[-1])
    assert import_traces(tmp_path / "profile.json")[0] == 0
    # The table leaves out an operator that is the only child of one with its name.
    ours = workspace.stored(
        """
        with ranges as (from spans where kind = 'range'), repeats as (
            select any_value(c.span_id) as span_id
            from ranges as c join ranges as p on c.parent_span_id = p.span_id
            group by p.span_id having count(*) = 1 and bool_and(c.name = p.name)
        )
        select name, count(*) filter (repeats.span_id is null),
               sum(duration_ns) filter (repeats.span_id is null) / 1000,
               sum(self_ns) / 1000, sum(flops)
        from ranges left join repeats using (span_id) group by name
        """
    )
    assert len(ours) > 60
    assert {name: figures for name, *figures, _ in ours} == {
        name: pytest.approx(figures, abs=0.01) for name, (*figures, _) in table.items()
    }
    flops = {name: count for name, *_, count in ours if count}
    assert flops == {
        name: table[name][3] for name in ("aten::mm", "aten::addmm", "aten::bmm", "aten::conv2d")
    }
    assert workspace.stored(
        "select list(distinct step order by step) from spans where kind = 'range'"
    ) == [([2, 3, 4],)]
    assert workspace.stored(
        "select count(*) > 100 from allocations where freed_ns is not null"
    ) == [(True,)]
