"""The benchmark's estimate of a step's time, on a small program in the form that the H100's compiler writes."""

from data import close

from benchmarks.kernels import estimate

PROGRAM = """
%product (a: bf16[4000,4000]) -> f32[4000,4000] {
  %a = bf16[4000,4000]{1,0} parameter(0)
  ROOT %dot = f32[4000,4000]{1,0} dot(%a, %a), lhs_contracting_dims={0}, algorithm=dot_bf16_bf16_f32_x3
}

%cut (a: f32[4000,4000]) -> f32[1000,4000] {
  %a = f32[4000,4000]{1,0} parameter(0)
  ROOT %slice = f32[1000,4000]{1,0} slice(%a), slice={[0:1000], [0:4000]}
}

%body (a: f32[1000,4000]) -> f32[1000,4000] {
  %a = f32[1000,4000]{1,0} parameter(0)
  ROOT %copy = f32[1000,4000]{1,0} copy(%a)
}

ENTRY %main (x: bf16[4000,4000]) -> f32[1000,4000] {
  %x = bf16[4000,4000]{1,0} parameter(0)
  %gemm = f32[4000,4000]{1,0} fusion(%x), kind=kCustom, calls=%product
  %part = f32[1000,4000]{1,0} fusion(%gemm), kind=kLoop, calls=%cut
  %steps = f32[1000,4000]{1,0} while(%part), body=%body, backend_config={"known_trip_count":{"n":"5"}}
  ROOT %refresh = f32[1000,4000]{1,0} while(%steps), body=%body
}
"""


def test_products_slices_and_loops():
    found = estimate(PROGRAM, taken=0.5)
    products = 3 * 2 * 4000**3 / 800e12
    other_bytes = 32e6 * (1 + 5 + 0.5)
    expected = [products, other_bytes, products + other_bytes / 3e12]
    close([found["products_s"], found["other_bytes"], found["calculated_s"]], expected, 0)
