package checkpoint

import (
	"fmt"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/internal/hint"
)

// A DType is a type of element.
type DType struct {
	Size  int // in bytes
	casts bool
}

// dtypes has the names of safetensors and PyTorch, and the usual short ones.
var dtypes = []struct {
	DType
	names string
}{
	{DType{8, true}, "f64 float64 fp64 double"},
	{DType{4, true}, "f32 float32 fp32 float"},
	{DType{2, true}, "bf16 bfloat16 f16 float16 fp16 half"},
	{DType{16, false}, "complex128"},
	{DType{8, false}, "i64 int64 u64 uint64 c64 complex64"},
	{DType{4, false}, "i32 int32 u32 uint32"},
	{DType{2, false}, "i16 int16 u16 uint16"},
	{DType{1, false}, "i8 int8 u8 uint8 bool fp8 float4_e2m1fn_x2"},
}

// ParseDType reads the name of a type, in any case.
func ParseDType(name string) (DType, error) {
	lower := strings.TrimPrefix(strings.ToLower(strings.TrimSpace(name)), "torch.")
	if strings.HasPrefix(lower, "f8_e") || strings.HasPrefix(lower, "float8_e") {
		lower = "fp8"
	}
	for _, d := range dtypes {
		if slices.Contains(strings.Fields(d.names), lower) {
			return d.DType, nil
		}
	}
	return DType{}, hint.With(fmt.Errorf("unknown dtype %.40q", name), "a dtype has whole bytes and a name such as bf16, float32, F8_E4M3 or int8")
}
