import pytest

from aiogpu._languages.opencl.padding import NAME, pad_empty_kernels


@pytest.mark.parametrize(
    "source",
    [
        "kernel void k(@) {}",
        "/* é\n */ __kernel void k(\n@\n) { barrier_free(); }",
        "void f() {}\nkernel __attribute__((reqd_work_group_size(1, 1, 1))) void k(@) { f(); }",
        "kernel void k(global int *x) { x[0] = get_work_dim(); }",
        "kernel void k() {}\nkernel void caller(int n) { k(); }",
        "// kernel void k() {}\nvoid helper() {}",
    ],
)
def test_only_kernels_without_arguments_get_one(source):
    expected = source.replace("@", f"int {NAME}").replace(f"int {NAME}\n)", f"\nint {NAME})")
    assert pad_empty_kernels(source.replace("@", "")) == expected


def test_void_is_replaced():
    assert pad_empty_kernels("kernel void k(void) {}") == f"kernel void k(int {NAME}) {{}}"
