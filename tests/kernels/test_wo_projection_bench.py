"""The output projection's benchmark gives its verdicts on times that the tests supply."""

from bench.wo_projection import check_targets


def verdicts(decode, prefill):
    return check_targets({1: ({1: {"Triton": 20.0} | decode, 512: {"Triton": 90.0} | prefill}, 16.0)})


def test_auto_must_keep_up_with_the_faster_kernel_at_each_size():
    decode, prefill = {"DeepGEMM": 30.0, "auto": 20.0}, {"DeepGEMM": 50.0, "auto": 50.0}
    assert verdicts(decode, prefill) == [True, True, True]
    assert verdicts(decode, prefill | {"auto": 90.0}) == [True, False, True]
    assert verdicts(decode | {"auto": 30.0}, prefill) == [True, True, False]


def test_autos_targets_are_missed_if_deep_gemm_did_not_run():
    assert verdicts({}, {}) == [True, False, False]
