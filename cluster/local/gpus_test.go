package local

import (
	"os"
	"strings"
	"testing"
	"testing/fstest"
)

func TestGPUsOfOtherKinds(t *testing.T) {
	node := func(minor string) *fstest.MapFile {
		return &fstest.MapFile{Data: []byte("simd_count 304\ndrm_render_minor " + minor + "\nhive_id 0\n")}
	}
	const topology = "sys/class/kfd/kfd/topology/nodes/"
	amd := fstest.MapFS{
		topology + "0/properties": node("0"), topology + "1/properties": node("128"),
		topology + "2/properties": node("136"), topology + "3/properties": node("144"),
		"dev/dri/renderD128": {}, "dev/dri/renderD144": {},
	}
	whole := fstest.MapFS{"dev/nvidia3": {}, "dev/nvidia5": {}, "dev/nvidiactl": {}}
	divided := fstest.MapFS{"dev/nvidia0": {}, "proc/driver/nvidia/capabilities/gpu0/mig/gi1/ci0/access": {}}
	const listing = "GPU 0: NVIDIA A100-SXM4-40GB (UUID: GPU-5d5b)\n" +
		"  MIG 3g.20gb     Device  0: (UUID: MIG-c6d4-aa)\n  MIG 3g.20gb     Device  1: (UUID: MIG-cba6-bb)\n"

	for _, c := range []struct {
		root           fstest.MapFS
		variable, want string
	}{
		{amd, "", "0,1"},
		{amd, "HIP_VISIBLE_DEVICES=1", "1"},
		{amd, "ROCR_VISIBLE_DEVICES=1", "0"},
		{whole, "ROCR_VISIBLE_DEVICES=1", "0,1"},
		{divided, "", "MIG-c6d4-aa,MIG-cba6-bb"},
	} {
		for _, name := range []string{"CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"} {
			t.Setenv(name, "")
			os.Unsetenv(name)
		}
		if name, value, ok := strings.Cut(c.variable, "="); ok {
			t.Setenv(name, value)
		}
		if got := strings.Join(gpusIn(c.root, func() string { return listing }), ","); got != c.want {
			t.Errorf("with %q, got %q, want %q", c.variable, got, c.want)
		}
	}
}
