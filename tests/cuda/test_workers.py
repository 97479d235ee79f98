"""The processes that run Triton."""

import time

import pytest

from truefuse.backends.cuda.compile import pool

JOB = {"source": "raise ValueError('from the source')", "entry": "kernel", "capability": 90}


@pytest.mark.parametrize(("cores", "jobs", "ahead"), [(3, 100, 2), (16, 4, 1), (1, 100, 0)])
def test_workers_that_start_ahead_get_the_jobs(cores, jobs, ahead, monkeypatch):
    monkeypatch.setattr(pool, "usable_cores", lambda: cores)
    pool._idle.close()
    pool.start_ahead(jobs)
    early = list(pool._idle.workers)
    ((_, reply),) = pool.run_all([JOB])
    assert len(early) == ahead and "from the source" in reply["error"]
    assert set(early) <= set(pool._idle.workers) and len(pool._idle.workers) == max(ahead, 1)
    pool._idle.close()


def test_a_job_runs_while_the_next_is_being_made(tmp_path):
    def jobs():
        yield {**JOB, "source": f"open({str(tmp_path / 'begun')!r}, 'w').close()"}
        for _ in range(1200):
            if (tmp_path / "begun").exists():
                yield JOB
                return
            time.sleep(0.1)

    assert "from the source" in dict(pool.run_all(jobs()))[1]["error"]
