package slurm

import (
	"debug/elf"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/lockstep/lockstep/cluster"
)

func TestFit(t *testing.T) {
	small := cluster.Resources{CPUs: 4, GPUs: 1}
	large := cluster.Resources{CPUs: 8, GPUs: 4, Custom: map[string]float64{"ssd": 1}}
	nodes := []node{
		{cluster.Node{Name: "busy", Total: large}, "x86_64"},
		{cluster.Node{Name: "arm", Total: large, Free: large}, "aarch64"},
		{cluster.Node{Name: "small", Total: small, Free: small}, "x86_64"},
		{cluster.Node{Name: "unbooted", Total: large, Free: large}, ""},
	}
	program := binary{"/bin/driver", elf.EM_X86_64}
	ssd := cluster.Bundle{Resources: cluster.Resources{Custom: map[string]float64{"ssd": 0.5, "none": 0}}}

	for want, bundles := range map[string][]cluster.Bundle{
		"--cpus-per-task=1 --gres=none on [busy small], not [arm]":           {{}, {}},
		"--cpus-per-task=1 --gres=gpu:1 on [small], not [arm]":               {bundle("", 0, 0.25)},
		"--cpus-per-task=3 --gres=gpu:2,ssd:1 on [unbooted busy], not [arm]": {bundle("", 2.5, 2), ssd},
		"--cpus-per-task=8 --gres=none on [busy], not []":                    {bundle("busy", 8, 0)},
	} {
		d, err := fit(bundles, nodes, program)
		must(t, err)
		wantEqual(t, fmt.Sprintf("%s %s on %v, not %v", cpuOption(d.each), gresOption(d.each, ""), d.chosen(), d.foreign), want)
	}

	for want, bundles := range map[string][]cluster.Bundle{
		"9 CPUs on one node, and can on only 0":                 {bundle("", 9, 0)},
		"1 CPU, 1 ssd on each of 4 nodes, and can on only 3":    {ssd, {}, {}, {}},
		"1 CPU, 2 GPUs on busy and on small, and can on only 1": {bundle("busy", 0, 2), bundle("small", 0, 1)},
	} {
		_, err := fit(bundles, nodes, program)
		if wantError(t, err, want, "separate jobs"); !errors.Is(err, cluster.ErrNeverFits) {
			t.Errorf("%v is not ErrNeverFits", err)
		}
	}

	_, err := fit([]cluster.Bundle{bundle("arm", 1, 0)}, nodes, program)
	wantError(t, err, "/bin/driver is not built for arm, whose processor is aarch64", "Binary")
	wantError(t, err, "", "GOARCH=arm64")
}

func TestRefusalsWithoutSlurm(t *testing.T) {
	t.Setenv("PATH", t.TempDir())
	t.Setenv("SLURM_JOB_ID", "")
	_, err := (&Engine{}).Nodes(t.Context())
	wantError(t, err, "scontrol, one of Slurm's commands, is not on the PATH", "login node")

	machO := filepath.Join(t.TempDir(), "lockstep")
	must(t, os.WriteFile(machO, append([]byte("\xcf\xfa\xed\xfe"), make([]byte, 100)...), 0o700))
	for binary, want := range map[string]string{machO: "is not a Linux program", machO + "x": "no such file"} {
		_, err = (&Engine{Binary: binary}).Allocate(t.Context(), claimOf(t, cluster.Bundle{}))
		wantError(t, err, want, "Binary")
	}
}
