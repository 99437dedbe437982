"""The fuzz check, through pytest."""

FUZZ = ("--njt-op=foreach.neg", "--njt-check=fuzz", "--njt-device=cpu", "--njt-dtype=float32", "--njt-fuzz=200")

# No curated sample has a tensor of 6 elements in one dim.
WRONG_AT_SIX = "return [r + 1 if r.shape == (6,) else r for r in real(*args, **kwargs)]"


def test_a_failure_shrinks_to_a_sample_that_its_command_reruns(njt):
    njt.plant("_foreach_neg", WRONG_AT_SIX)
    run = njt.run(*FUZZ)
    run.assert_outcomes(failed=1)
    [finding] = run.findings
    # Hypothesis 6.168 stops two steps short.
    assert finding["sample"] in ("list:sizes=6", "list:sizes=1_1_6")
    [command] = run.rerun_commands
    assert [each["sample"] for each in njt.run(*command).findings] == [finding["sample"]]


def test_a_known_bug_does_not_stop_the_search(njt):
    njt.plant("_foreach_neg", "if len(args[0]) == 4:\n    raise RuntimeError\n" + WRONG_AT_SIX)
    known = njt.write(
        "known.toml",
        'format = 1\n[[issue]]\nid = "planted"\ntitle = "t"\nops = ["foreach.neg"]\nkinds = ["unexpected-error"]',
    )
    run = njt.run(*FUZZ, f"--njt-known={known}")
    assert {finding["known"] for finding in run.findings if finding["kind"] == "unexpected-error"} == {"planted"}
    assert [finding["kind"] for finding in run.findings if not finding["known"]] == ["wrong-value"]


def test_the_seed_decides_what_is_drawn(njt):
    njt.plant("_foreach_neg", "raise RuntimeError")
    known = njt.write("known.toml", 'format = 1\n[[issue]]\nid = "all"\ntitle = "t"\nops = ["foreach.neg"]')

    def drawn(seed):
        run = njt.run(*FUZZ[:-1], "--njt-fuzz=30", f"--njt-seed={seed}", f"--njt-known={known}")
        return [finding["sample"] for finding in run.findings]

    assert drawn(1) == drawn(1) != drawn(2)
